# @package _global_
# PPO with a critic (arXiv 1707.06347).
defaults:
  - grpo
  - _self_

algorithm:
  advantage: gae
  kl:
    coef: 0.01
    estimator: k1
    apply_to: reward
  aggregator: token_mean
