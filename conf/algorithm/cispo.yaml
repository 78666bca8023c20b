# @package _global_
# CISPO (MiniMax-M1, arXiv 2506.13585).
defaults:
  - grpo
  - _self_

algorithm:
  loss: cispo
  clip_low: 1.0               # no lower bound
  clip_high: 4.0              # the importance weight is at most 1 + 4 = 5
  aggregator: token_mean
