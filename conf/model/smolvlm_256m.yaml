# @package _global_
defaults:
  - override /task: shapes

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor_kwargs:           # one tile of 64 tokens per image, instead of up to 17 tiles
    do_image_splitting: false
    size:
      longest_edge: 512
rollout:
  group_size: 8
trainer:
  lr: 2.0e-5
