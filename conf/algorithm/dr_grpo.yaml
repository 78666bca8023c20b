# @package _global_
# Dr. GRPO (arXiv 2503.20783): no division by the group's standard deviation, or by the response's length.
defaults:
  - grpo
  - _self_

algorithm:
  advantage:
    grpo:
      scale: none
  aggregator: constant
