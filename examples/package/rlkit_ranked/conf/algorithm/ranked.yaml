# @package _global_
defaults:
  - grpo
  - _self_

algorithm:
  shapers: unoriginal
  filters: spread
  advantage: rank
  aggregator: root_length
