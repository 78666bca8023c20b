# @package _global_
# Your own files: task=custom task.train=FILE [task.eval=FILE]
task:
  instruction: auto
  rewards: auto               # math, choice or label, whichever suits the answers
rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 256
