"""What is known about each `model_type`. Any other causal LM still trains, with data parallelism alone."""

# Their released checkpoints carry code of their own, but have Llama's tensor names and arithmetic.
LLAMA_ALIASES = {"aquila", "skywork"}

# These keep packed samples apart, given positions that restart. A test checks each one for leakage.
PACKABLE = {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "deepseek_v3"}
