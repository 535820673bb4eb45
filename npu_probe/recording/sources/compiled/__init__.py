"""The `torch.compile` backend: records inside compiled forward and backward graphs."""
