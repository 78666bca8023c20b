# DAPO teaches SmolLM2-135M to route a bank's customers. banking77.py has the command, the data and the reward.
defaults:
  - config
  - override task: custom
  - _self_

plugins: [examples/banking77.py]
task:
  train: generated
  eval: generated
  generator: banking77
  rewards: intent
  instruction: null
  prompt_template: |-
    A bank customer writes: "{prompt}"
    Which topic is it: delivery, pin, exchange, refund, close or lost? Answer with one word.
rollout:
  max_response_tokens: 8
  max_refills: 1              # late in the run most groups are all right, and more refills only cost time
trainer:
  steps: 20
