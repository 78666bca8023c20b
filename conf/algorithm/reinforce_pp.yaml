# @package _global_
# REINFORCE++ (arXiv 2501.03262).
defaults:
  - grpo
  - _self_

algorithm:
  advantage: reinforce_pp
  kl:
    coef: 0.01
    estimator: k1
    apply_to: reward
  aggregator: token_mean
