"""The learner, sharded over ranks by DeepSpeed."""
