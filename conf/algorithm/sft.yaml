# @package _global_
# Supervised fine-tuning on a teacher's samples. Name the teacher with +models.teacher.path=PATH
defaults:
  - grpo
  - _self_

actor: teacher                # the teacher generates the samples; the policy is still the model that is trained
algorithm:
  advantage: sft
  aggregator: token_mean
trainer:
  minibatches: 1
