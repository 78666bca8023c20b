# @package _global_
# REINFORCE with a leave-one-out baseline (arXiv 2402.14740).
defaults:
  - grpo
  - _self_

algorithm:
  advantage: rloo
  aggregator: token_mean
