# This machine, whatever allocation it is part of.
kind: local
