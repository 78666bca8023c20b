# @package _global_
# Maximum Likelihood Reinforcement Learning (arXiv 2602.02710).
defaults:
  - grpo
  - _self_

algorithm:
  advantage: max_rl
  aggregator: token_mean
