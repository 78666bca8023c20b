# @package _global_
defaults:
  - 2_overlong_filtering
  - _self_

algorithm:
  clip_high: 0.28
