"""What lets a run outlive its process: checkpoints, resuming, signals, and running out of memory."""
