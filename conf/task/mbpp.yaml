# @package _global_
# Short Python problems (Austin et al. 2021). The instruction shows the first test, which names the function.
task:
  train: {path: google-research-datasets/mbpp, subset: full, split: train}
  eval: {path: google-research-datasets/mbpp, subset: full, split: test}
  instruction: auto
  rewards: python_tests
rollout:
  max_prompt_tokens: 512
  max_response_tokens: 512
