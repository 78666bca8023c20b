# @package _global_
# DAPO (arXiv 2503.14476): GRPO with four changes.
defaults:
  - grpo
  - _self_

algorithm:
  clip_high: 0.28             # clip-higher
  loss:
    ppo:
      dual_clip: 10.0
  aggregator: token_mean      # token-level loss
  filters: dynamic_sampling
  shapers: soft_overlong
task:
  skip_solved: true           # not in the paper: dynamic sampling would most likely drop such a prompt again
