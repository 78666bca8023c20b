# @package _global_
# On-policy distillation. Name the teacher with +models.teacher.path=PATH
defaults:
  - grpo
  - _self_

algorithm:
  advantage: opd
  aggregator: token_mean
trainer:
  minibatches: 1
