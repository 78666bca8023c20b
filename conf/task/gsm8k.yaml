# @package _global_
# Grade-school word problems (Cobbe et al. 2021).
task:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  worked_solutions: true
  instruction: auto
  rewards: math
rollout:
  max_prompt_tokens: 512
  max_response_tokens: 384
