# @package _global_
# Plain GRPO, the first rung of the DAPO paper's ablation. Each later rung adds one change to the previous rung.
algorithm:
  aggregator: sequence_mean
