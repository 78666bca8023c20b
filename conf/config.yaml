# Every key, with its meaning. The groups' files apply over this one in the order below, and the command line last.
defaults:
  - _self_
  - algorithm: dapo
  - task: arithmetic
  - model: smollm2_135m
  - cluster: auto

seed: 0
dry_run: false                # check everything, show the plan, load no weights
output_dir: null              # null is a dated folder, and an earlier run's resumes it; under -m it is the sweep's
plugins: []                   # modules or .py files to import
actor: policy                 # who samples in training: the policy, or one of `models`
models: {}                    # by name, as in +models.teacher.path=PATH; docs/distillation.md has their keys

model:
  path: ???                   # a folder, or a name on the hub
  dtype: auto                 # fp32 or bf16; auto is bf16 on a CUDA device that has it, else fp32
  chat_template_kwargs: {}
  stop_tokens: []             # more tokens that end a reply, as text or ids, beside the model's and its template's
  processor_kwargs: {}        # for a vision-language model's image processor, such as do_image_splitting or size
  freeze_vision: false        # leave its vision tower and connector as they are; LoRA always does
  lora:
    rank: 0                   # 0 trains all the weights
    alpha: null               # the adapter is scaled by alpha / rank; null is the rank
    targets: all-linear       # or a list of layers' names, such as [q_proj, v_proj]

task:
  train: null                 # a file, folder, glob, hub data set or `generated`; several as a list or by name
  eval: null                  # the same; null turns evaluation off
  generator: {}               # slot: what makes the `generated` tasks
  environment: tool_loop      # slot: what plays an episode; this one is a single turn unless there are tools
  tools: {}                   # slot; each entry also takes `timeout`
  tool_format: auto           # hermes or plain; auto is hermes if the chat template asks for it
  prompt_key: null            # null detects the column; a dotted name reaches into a nested one
  answer_key: null
  context_keys: null          # more columns for the prompt; null detects `context`, `system`, `tools`, ...; [] is none
  encoding: null              # of a text file that is not Unicode, such as cp1252 or gbk
  choice_answers: null        # how answers name an option: text, letter, index0 or index1; null is the one that fits
  decimal_comma: null         # whether the answer 1,5 is 1.5; null goes by what the file shows
  worked_solutions: null      # cut each answer to its final one (#### 72, the last box); null does so for maths rewards
  image_key: null             # null detects `image` or `images`; false leaves a column of that name alone
  max_image_pixels: 50000000  # a larger picture is refused before it is decoded
  fetch_image_urls: false     # download the pictures that rows name by http(s) URL
  deduplicate: false          # keep only the first row of each prompt
  overlong_prompts: skip      # or refuse
  unreadable_answers: refuse  # or skip: rows whose gold a reward cannot judge by
  system_prompt: null         # for prompts that have none
  prompt_template: null       # {prompt} stands for the question, and {NAME} for another column
  instruction: null           # follows the question; auto is the one that the rewards need, where none is asked for
  raw_prompts: false          # no chat template, for a base model
  rewards: {}                 # slot; each entry also takes `weight` (a number or a schedule), `timeout` and `threads`
  correct: null               # the reward that says what is correct; null is the first that applies
  on_reward_error: stop       # or count, which leaves the trace out and goes on
  on_environment_error: stop  # or count, which ends the episode with stop=error and goes on

algorithm:
  clip_low: 0.2               # the ratio is held to [1 - clip_low, 1 + clip_high]
  clip_high: 0.2
  advantage: grpo             # slots with one entry
  loss: ppo
  aggregator: token_mean
  shapers: {}                 # slots with any number, applied in order
  filters: {}
  weighters: {}
  kl:
    coef: 0.0                 # a number or a schedule; 0 loads no reference model
    estimator: k3             # or k1 or k2
    apply_to: loss            # or reward
    by_ratio: false           # in the loss, multiply it by the ratio, as TRL does
    target: null              # a KL for each token, towards which coef adapts
    horizon: 10000            # in traces: the larger, the slower coef adapts
  entropy:
    coef: 0.0                 # of the bonus: a number or a schedule
  mismatch:                   # between the sampler's log-probs and the learner's
    correction: auto          # cap, band or none; auto is cap, unless the two are the same
    level: token              # or sequence
    cap: 2.0
    band: [0.5, 5.0]
  replay:
    capacity: 0               # groups to keep, which stand in for flat ones; 0 is off
    max_age: 8                # in steps
    recompute: true           # false keeps their advantages as they were
  critic:                     # loaded if the advantage needs values
    lr: 1.0e-5
    lr_warmup_steps: 0
    warmup_steps: 0           # in which only the critic trains
    clip: 0.5                 # of a value's change within a step; null is none

rollout:
  group_size: 8               # samples for each prompt
  max_prompt_tokens: 1024     # after templating
  max_response_tokens: 256    # sampled, over all the turns of an episode
  max_turns: 8
  max_observation_tokens: 2048  # room in an episode's context for what the environment and the template add
  max_tool_tokens: 512        # of one result; the rest is cut off
  temperature: 1.0
  top_p: 1.0
  max_refills: 3              # further rounds of sampling in a step, in place of the groups that filters drop
  max_sequences: auto         # generated at once by each engine; it changes memory and speed, never the batch
  max_staleness: 0            # how many steps sampling may run ahead of training; 0 is synchronous
  pause_for_updates: false    # running episodes go on with new weights, instead of delaying them

trainer:
  steps: 100                  # a step is one rollout batch; 0 only evaluates
  prompts_per_step: 16        # with fewer, a few prompts steer each update, and a small model loses its rarer answers
  minibatches: 2              # a step makes minibatches x epochs optimizer updates
  epochs: 1
  lr: 1.0e-6
  warmup_steps: 0
  lr_schedule: constant       # or linear or cosine, which fall towards 0 after the warm-up
  weight_decay: 0.0
  max_grad_norm: 1.0          # 0 clips nothing
  micro_batch_tokens: auto    # in one forward pass; it changes memory and speed, never the gradient
  activation_checkpointing: auto  # compute layers again in the backward pass: true is all, auto as few as fit
  max_idle_steps: 10          # stop after this many in a row with nothing to train on; 0 never stops
  eval_every: 0               # 0 evaluates only before and after training
  save_every: 25              # 0 saves a checkpoint only when the run ends or is stopped
  keep_checkpoints: auto      # the last ones; 0 keeps all; auto is what the run's last launch had, and 2 in a new run
  keep_best: null             # also keep, and export as best/, the one with the highest of this metric: eval/accuracy

eval:
  samples: 1                  # for each prompt
  temperature: 0.0            # 0 is greedy
  top_p: 1.0
  max_response_tokens: null   # null is the rollout's
  max_prompts: null           # null is all

cluster:
  backend: auto               # auto, embedded or ray
  device: auto                # cpu or cuda; embedded also takes cuda:1, mps, ...
  check_memory: true          # refuse a run that clearly cannot fit
  gpu_gib: null               # the memory of each GPU; null asks the GPUs. A dry run plans for it on any machine
  peak_tflops: null           # of each device, for time/mfu; null is the measured rate of a matrix product
  address: null               # Ray: HOST:PORT or auto joins a cluster; null starts a private one
  gpus: null                  # how many Ray uses; null is all. A dry run plans for that many on any machine
  colocate: null              # Ray: learners and engines take turns on the same GPUs; null is true if synchronous
  learners: null              # Ray: DeepSpeed ranks; null fills the GPUs
  engines: null               # Ray: vLLM engines; null fills the GPUs, or half of them if they are not shared
  tensor_parallel: 1          # Ray: GPUs for each engine
  zero_stage: auto            # Ray: 0 to 3; auto is 2, or 3 where memory demands it
  offload: auto               # Ray: what the host's memory holds: none, optimizer or all; auto is the least that fits
  deadline: 7200              # Ray: seconds after which a worker that has not answered is taken for dead
  max_restarts: 5             # Ray: of dead workers, in one launch

resume:
  allow_changes: false        # go on from a checkpoint although the model, algorithm or data have changed

log:
  tokens: false               # also write token ids and advantages in the rollout log
  image_attention: false      # measure the grounding/ metrics, at the price of a pass, where no component does
  wandb: null                 # a project of Weights & Biases; needs rlkit[wandb]
  final_metric: null          # what a job returns to a sweep; null is eval/accuracy or a rating, or else reward/mean

hydra:
  output_subdir: null
  job:
    chdir: false
  help:
    template: |
      rlkit: reinforcement learning on language models.

        rlkit [GROUP=CHOICE ...] [KEY=VALUE ...]    one run; add dry_run=true to see its plan
        rlkit -m KEY=A,B                            a sweep
        rlkit --config-dir DIR [--config-name NAME] with your own YAML files, or a saved run's
        python -m rlkit.check [KEY=VALUE ...]       test the numerics on your model, plugins and cluster
        python -m rlkit.report DIR...               curves, diagnosis and samples in one HTML file
        python -m rlkit.components                  what each slot can hold
        eval "$$(rlkit -sc install=bash)"            tab completion; also zsh and fish

      == Groups ==

      $APP_CONFIG_GROUPS
      == Keys ==

      $CONFIG
