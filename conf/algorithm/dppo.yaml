# @package _global_
# Divergence Proximal Policy Optimization (arXiv 2602.04879).
defaults:
  - grpo
  - _self_

algorithm:
  advantage:
    grpo:
      scale: none
  loss: dppo
  aggregator: token_mean
