# @package _global_
# Your own files: task=custom task.train=questions.jsonl [task.eval=held_out.jsonl]
task:
  rewards: math
rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 256
