# @package _global_
# DAPO's training set, evaluated on AIME 2024.
task:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: BytedTsinghua-SIA/AIME-2024
  answer_key: reward_model.ground_truth
  rewards: math
rollout:
  max_prompt_tokens: 2048
  max_response_tokens: 8192
trainer:
  steps: 500
  eval_every: 20
eval:
  samples: 1                  # the file holds each of its 30 problems 32 times, so this is avg@32
  temperature: 1.0
  top_p: 0.7
