"""The policy in PyTorch: loading, packing, attention, log-probs, the learner and the sampler."""
