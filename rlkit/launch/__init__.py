"""Hydra: composing a config from groups, files and the command line, and launching its jobs."""
