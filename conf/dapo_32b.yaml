# The recipe of the DAPO paper (arXiv 2503.14476): python -m rlkit --config-name dapo_32b cluster.address=auto
defaults:
  - algorithm: dapo
  - task: dapo_math
  - model: qwen2_5_32b
  - cluster: ray_colocated
  - _self_

algorithm:
  shapers:
    soft_overlong:
      cache: 4096
task:
  skip_solved: false  # the paper samples every prompt in every epoch
rollout:
  max_prompt_tokens: 2048
  max_response_tokens: 20480  # 16,384, plus 4,096 over which the overlong penalty grows
  max_refills: 9
trainer:
  max_grad_norm: 1.0
cluster:
  gpus: 128
