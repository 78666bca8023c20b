# @package _global_
# Dr. GRPO (arXiv 2503.20783): no division by the group's deviation, nor by a trace's length.
defaults:
  - grpo
  - _self_

algorithm:
  advantage:
    grpo:
      scale: none
  aggregator: constant
