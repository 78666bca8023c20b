# @package _global_
# GDPO (arXiv 2601.05242): each reward is normalised on its own.
defaults:
  - grpo
  - _self_

algorithm:
  advantage: gdpo
  aggregator: token_mean
