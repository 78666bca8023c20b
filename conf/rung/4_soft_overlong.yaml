# @package _global_
defaults:
  - 3_clip_higher
  - _self_

algorithm:
  shapers: soft_overlong
