# @package _global_
# One process, on a CPU or on one accelerator.
cluster:
  backend: embedded
