# @package _global_
# Generated one-line sums. task.generator.arithmetic.level=2 and 3 are harder.
task:
  train: generated
  eval: generated
  generator:
    arithmetic:
      level: 1
  rewards: last_number
rollout:
  max_prompt_tokens: 256
  max_response_tokens: 48     # a truncated response scores 0, so some of the untrained model's responses must fit
  max_refills: 1              # late in the run nearly every group is all correct, and more refills only cost time
trainer:
  steps: 16
  prompts_per_step: 4         # the questions are all alike, so a small batch is enough
  lr_schedule: linear
  micro_batch_tokens: 512     # two groups; more would take memory and save no time
eval:
  max_prompts: 200
  max_response_tokens: 200    # a higher limit, so that accuracy measures arithmetic and not truncation
