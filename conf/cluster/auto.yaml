# This machine. Inside a scheduler's allocation of several nodes, the run is refused.
kind: auto
