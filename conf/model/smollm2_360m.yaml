# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
rollout:
  group_size: 8
trainer:
  lr: 1.0e-5
