"""Runs a person's own program as the child of a worker."""
