# @package _global_
# DAPO's training set, evaluated on AIME 2024.
task:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: BytedTsinghua-SIA/AIME-2024
  deduplicate: true           # these files hold each of their prompts many times
  instruction: auto
  rewards: math
rollout:
  max_prompt_tokens: 2048
  max_response_tokens: 8192
trainer:
  steps: 500
  eval_every: 20
eval:
  samples: 32
  temperature: 1.0
  top_p: 0.7
