# @package _global_
defaults:
  - 1_grpo
  - _self_

algorithm:
  weighters: overlong_filter
