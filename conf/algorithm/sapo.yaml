# @package _global_
# Soft Adaptive Policy Optimization (arXiv 2511.20347).
defaults:
  - grpo
  - _self_

algorithm:
  loss: sapo
  aggregator: sequence_mean
