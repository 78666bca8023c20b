# @package _global_
# Generated puzzles; needs the extra rlkit[reasoning-gym]. Choose one with task.generator.reasoning_gym.name.
task:
  train: generated
  eval: generated
  generator:
    reasoning_gym:
      name: chain_sum
  instruction: auto
  rewards: reasoning_gym
rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 256
