# @package _global_
# Group Sequence Policy Optimization (arXiv 2507.18071).
defaults:
  - grpo
  - _self_

algorithm:
  loss: gspo
  aggregator: sequence_mean
  clip_low: 3.0e-4
  clip_high: 4.0e-4
