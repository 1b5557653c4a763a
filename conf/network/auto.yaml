# No adapter is named. One node talks over loopback, and several over the interface that leads to the first.
env: {}
