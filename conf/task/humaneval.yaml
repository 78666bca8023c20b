# @package _global_
# Python functions from their docstrings (Chen et al. 2021). It has only a test split, so a model that is trained
# here can no longer be measured on HumanEval.
task:
  train: {path: openai/openai_humaneval, split: test}
  eval: 0.2
  instruction: auto
  rewards: python_tests
rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 512
