# @package _global_
# Chooses for the hardware that is there, and says which and why.
cluster:
  backend: auto
