# @package _global_
# Generated sums that are too large to do in the head, and a calculator.
task:
  train: generated
  eval: generated
  generator: large_sums
  tools: calculator
  tool_format: plain          # as in the example that each prompt has
  rewards: last_number
rollout:
  max_prompt_tokens: 512
  max_response_tokens: 48
  max_turns: 3
  max_observation_tokens: 128
  max_tool_tokens: 40
  max_refills: 1
trainer:
  steps: 20
  prompts_per_step: 4
  lr_schedule: linear
eval:
  max_prompts: 200
