# @package _global_
# Direct Preference Optimization (arXiv 2305.18290), on rows with `prompt`, `chosen` and `rejected`.
defaults:
  - grpo
  - _self_

actor: data
algorithm:
  advantage: preference
  loss:
    dpo:
      beta: 0.1
  aggregator: sequence_mean   # a pair counts as one sequence, so this is the mean over pairs
trainer:
  minibatches: 1
