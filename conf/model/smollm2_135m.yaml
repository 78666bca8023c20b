# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  group_size: 8
trainer:
  lr: 2.0e-5
