# @package _global_
# One vector for each text. Give data.path=<file>, and features.pretrained for any other `transformers` encoder.
task: features
features:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  batch_size: 32
  encoders:
    embedding:
      max_tokens: 256
      pooling: mean
      normalize: true

miniature:
  cluster:
    devices: 2
  data:
    path: builtin:text
  features:
    out: null
    pretrained: null
    encoders:
      embedding:
        pretrained: null
        config:
          model_type: bert
          hidden_size: 16
          intermediate_size: 32
          num_hidden_layers: 2
          num_attention_heads: 2
