"""The parts of a sweep. commands/sweep.py puts them together."""
