# @package _global_
# Clips and their captions through HunyuanVideo's frozen encoders. Give data.path=<manifest>.
task: features
features:
  pretrained: hunyuanvideo-community/HunyuanVideo
  num_workers: 16
  sizes: [  # height and width, each of about 640 × 640 pixels
    [416, 960], [448, 864], [480, 832], [512, 768], [544, 736], [640, 640],
    [736, 544], [768, 512], [832, 480], [864, 448], [960, 416],
  ]
  lengths: [17, 33, 49, 65, 81, 97, 113, 129]
  encoders:
    latents:
      input: video
      subfolder: vae
      class_name: AutoencoderKLHunyuanVideo
      precision: fp16
      tiling: true
    prompt_embeds:
      subfolder: text_encoder
      tokenizer_subfolder: tokenizer
      class_name: LlamaModel
      precision: fp16
      # The model was trained behind this exact prefix, which is 95 tokens long.
      template: "<|start_header_id|>system<|end_header_id|>\n\n\
        Describe the video by detailing the following aspects: \
        1. The main content and theme of the video.\
        2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects.\
        3. Actions, events, behaviors temporal relationships, physical movement changes of the objects.\
        4. background environment, light, style and atmosphere.\
        5. camera angles, movements, and transitions used in the video:<|eot_id|>\
        <|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
      skip_tokens: 95
      max_tokens: 256
      pad: true
      layer: -3
    pooled_prompt_embeds:
      subfolder: text_encoder_2
      tokenizer_subfolder: tokenizer_2
      class_name: CLIPTextModel
      precision: fp16
      max_tokens: 77
      pooling: pooler

miniature:
  cluster:
    devices: 2
  data:
    path: builtin:clips
  features:
    out: null
    root: null
    pretrained: null
    num_workers: 2
    sizes: [[16, 32], [24, 24], [32, 16]]
    lengths: [5, 9]
    encoders:
      latents:
        pretrained: null
        precision: fp32
        config:
          latent_channels: 4
          block_out_channels: [8, 8, 8, 8]
          layers_per_block: 1
          norm_num_groups: 4
          spatial_compression_ratio: 8
          temporal_compression_ratio: 4
      prompt_embeds:
        pretrained: null
        precision: fp32
        template: "Video: {}"
        skip_tokens: 8
        max_tokens: 48
        config:
          model_type: llama
          hidden_size: 16
          intermediate_size: 32
          num_hidden_layers: 3
          num_attention_heads: 2
      pooled_prompt_embeds:
        pretrained: null
        precision: fp32
        config:
          model_type: clip_text_model
          hidden_size: 16
          intermediate_size: 32
          num_hidden_layers: 2
          num_attention_heads: 2
