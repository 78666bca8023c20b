# @package _global_
# Generated word problems with large numbers, and a calculator tool to solve them.
task:
  train: generated
  eval: generated
  generator: large_sums
  tools: calculator
  tool_format: plain          # matches the example call in each prompt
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
