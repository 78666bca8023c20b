# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  group_size: 8
trainer:
  prompts_per_step: 4
  lr: 2.0e-5
