# @package _global_
# Supervised fine-tuning on what a teacher samples: +models.teacher.path=PATH
defaults:
  - grpo
  - _self_

actor: teacher
algorithm:
  advantage: sft
  aggregator: token_mean
trainer:
  minibatches: 1
