"""Hydra-composed LLM training experiments."""
