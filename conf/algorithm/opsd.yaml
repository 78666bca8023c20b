# @package _global_
# On-policy self-distillation, from the data's `demonstration` column.
defaults:
  - grpo
  - _self_

algorithm:
  advantage: opsd
  aggregator: token_mean
trainer:
  minibatches: 1
