# @package _global_
# A private Ray on this machine's CPU, with two DeepSpeed ranks and one vLLM engine.
cluster:
  backend: ray
  device: cpu
  learners: 2
