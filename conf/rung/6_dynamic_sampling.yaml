# @package _global_
defaults:
  - 5_token_level_loss
  - _self_

algorithm:
  filters: dynamic_sampling
