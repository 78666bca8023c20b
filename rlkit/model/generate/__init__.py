"""The embedded sampler."""
