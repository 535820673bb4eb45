"""The training monitor: gradients and optimizer state over a long run."""
