# @package _global_
# The first of the DAPO paper's rungs, each of which adds to the one before: GRPO.
algorithm:
  aggregator: sequence_mean
