# @package _global_
# The model and batch of the DAPO paper.
defaults:
  - override /task: dapo_math

model:
  path: Qwen/Qwen2.5-32B
  dtype: bf16
rollout:
  group_size: 16
trainer:
  prompts_per_step: 512
  minibatches: 16
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  micro_batch_tokens: auto    # overrides the fixed size that task=arithmetic sets
  save_every: 10
cluster:
  zero_stage: 3
  tensor_parallel: 4
