# @package _global_
# Competition problems (Hendrycks et al. 2021), evaluated on MATH-500 (Lightman et al. 2023).
task:
  train: {path: DigitalLearningGmbH/MATH-lighteval, subset: default, split: train}
  eval: {path: HuggingFaceH4/MATH-500, split: test}
  unreadable_answers: skip    # the training set has only worked solutions, and some have no parsable final answer
  worked_solutions: true
  instruction: Put your final answer in \boxed{}.
  rewards: math
rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 2048
