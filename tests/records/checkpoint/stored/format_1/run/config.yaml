# To run this again: python -m rlkit --config-dir THIS_FOLDER [output_dir=NEW_FOLDER]
seed: 0
dry_run: false
output_dir: null
plugins:
- plugin.py
actor: policy
models: {}
model:
  path: tiny
  dtype: auto
  chat_template_kwargs: {}
  lora:
    rank: 0
task:
  train: data.jsonl
  eval: data.jsonl
  generator: {}
  prompt_key: null
  answer_key: null
  deduplicate: false
  overlong_prompts: skip
  unreadable_answers: refuse
  system_prompt: null
  prompt_template: null
  instruction: auto
  raw_prompts: false
  rewards:
    tally:
      threads: 0
  correct: null
  on_reward_error: stop
algorithm:
  clip_low: 0.2
  clip_high: 0.28
  advantage:
    grpo: {}
  loss:
    ppo:
      dual_clip: 10.0
  aggregator:
    token_mean: {}
  shapers:
    soft_overlong: {}
  filters:
    dynamic_sampling: {}
  weighters: {}
  kl:
    coef: 0.5
rollout:
  group_size: 2
  max_prompt_tokens: 1024
  max_response_tokens: 5
  temperature: 1.0
  top_p: 1.0
  max_refills: 3
  max_sequences: 128
  max_staleness: 0
trainer:
  steps: 2
  prompts_per_step: 2
  minibatches: 2
  epochs: 1
  lr: 0.02
  warmup_steps: 0
  lr_schedule: linear
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 1024
  max_idle_steps: 10
  eval_every: 0
  save_every: 25
  keep_checkpoints: 2
  keep_best: null
eval:
  samples: 1
  temperature: 0.0
  top_p: 1.0
  max_response_tokens: null
  max_prompts: 1
cluster:
  backend: auto
  device: cpu
  learners: 2
  zero_stage: 2
  check_memory: true
  deadline: 7200
  max_restarts: 5
resume:
  allow_changes: false
log:
  tokens: false
