# @package _global_
# Group Relative Policy Optimization (DeepSeekMath, arXiv 2402.03300). The paper has a KL coefficient of 0.04.
algorithm:
  advantage: grpo
  loss: ppo
  aggregator: sequence_mean
  shapers: []
  filters: []
  weighters: []
  clip_low: 0.2
  clip_high: 0.2
  kl:
    coef: 0.0
trainer:
  minibatches: 2              # with only one update per step, the ratio is 1 and clipping has no effect
