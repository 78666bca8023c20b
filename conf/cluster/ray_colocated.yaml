# @package _global_
# Learners and engines take turns on the same GPUs. vLLM sleeps during training, and gets its weights by CUDA IPC.
cluster:
  backend: ray
  device: cuda
  colocate: true
