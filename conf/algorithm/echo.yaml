# @package _global_
# GRPO, plus cross-entropy on the tools' results.
defaults:
  - grpo
  - _self_

algorithm:
  advantage: echo
  aggregator: token_mean
trainer:
  minibatches: 1
