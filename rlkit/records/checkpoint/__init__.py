"""Checkpoints: writing them, keeping some, and resuming from them."""
