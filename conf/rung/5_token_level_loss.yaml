# @package _global_
defaults:
  - 4_soft_overlong
  - _self_

algorithm:
  aggregator: token_mean
