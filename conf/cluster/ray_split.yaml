# @package _global_
# Learners and engines have separate GPUs, so they can work at the same time. Weights are sent by NCCL.
cluster:
  backend: ray
  device: cuda
  colocate: false
