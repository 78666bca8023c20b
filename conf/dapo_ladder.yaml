# The ablation of the DAPO paper (arXiv 2503.14476, table 1): python -m rlkit --config-name dapo_ladder
defaults:
  - algorithm: grpo
  - rung: 1_grpo
  - task: arithmetic
  - model: smollm2_135m
  - cluster: auto
  - _self_

trainer:
  max_idle_steps: 0  # never stop early, so that a stuck run still reports a result

hydra:
  mode: MULTIRUN
  output_subdir: null
  sweeper:
    params:
      rung: 1_grpo,2_overlong_filtering,3_clip_higher,4_soft_overlong,5_token_level_loss,6_dynamic_sampling
      seed: 0,1,2
