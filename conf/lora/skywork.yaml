# @package model.lora
# Skywork's LoRA settings, for any recipe.
rank: 32
alpha: 8
dropout: 0.1
targets: [q_proj, v_proj]
also_train: [embed_tokens, lm_head]
