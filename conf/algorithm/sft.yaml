# @package _global_
# Supervised fine-tuning on the data's own replies, or with +models.teacher.path=PATH on that model's samples.
defaults:
  - grpo
  - _self_

actor: auto                   # the teacher if there is one, and otherwise the data
algorithm:
  advantage: sft
  aggregator: token_mean
trainer:
  minibatches: 1
