# @package _global_
# Learners and engines have GPUs of their own, so they can work at the same time. Weights go by NCCL.
cluster:
  backend: ray
  device: cuda
  colocate: false
