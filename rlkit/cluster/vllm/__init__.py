"""Sampling with vLLM, and bringing it the learner's weights."""
