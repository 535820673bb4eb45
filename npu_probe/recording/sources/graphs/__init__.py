"""Values from NPUGraph and CUDAGraph replays, where no Python hook runs. See docs/reference/graphs.md."""
