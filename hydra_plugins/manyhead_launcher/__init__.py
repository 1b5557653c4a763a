"""The launcher plugin behind `run.py -m`."""
