"""The learner: gradients, the optimizer, and saving what was trained."""
