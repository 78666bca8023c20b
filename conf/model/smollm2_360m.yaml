# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
rollout:
  group_size: 8
trainer:
  prompts_per_step: 4
  lr: 1.0e-5
