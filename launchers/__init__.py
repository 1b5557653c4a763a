"""Checks the machine, spawns the workers and supervises them."""
