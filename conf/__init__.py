"""The YAML groups, their typed schema and their cross-checks. Nothing here imports torch."""
