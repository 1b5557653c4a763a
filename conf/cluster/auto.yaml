# The hosts that you list, else the scheduler's allocation that this command runs in, else this machine.
kind: auto
