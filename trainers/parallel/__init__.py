"""Parallelism, applied from outside to stock transformers models."""
