"""Stock transformers models: their configs, their starting weights and their export."""
