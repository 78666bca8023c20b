# @package _global_
# Generated images of coloured shapes, with questions on colour and count. It needs a vision-language model.
task:
  train: generated
  eval: generated
  generator: shapes
  rewards: shapes
rollout:
  max_prompt_tokens: 2048
  max_response_tokens: 12
  max_refills: 1
trainer:
  steps: 30
  prompts_per_step: 4
  lr_schedule: linear
eval:
  max_prompts: 100
