# No adapter or interface is named. A run on one node talks over loopback.
env: {}
