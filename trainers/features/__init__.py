"""Frozen encoders, run over a dataset once. Only encoders.py, encoding.py and their importers need torch."""
