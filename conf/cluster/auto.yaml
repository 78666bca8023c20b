# @package _global_
# Chooses a back end for the available hardware, and prints the choice and the reason.
cluster:
  backend: auto
