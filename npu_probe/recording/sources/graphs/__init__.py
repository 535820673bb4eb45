"""Values from NPUGraph and CUDAGraph replays, where no Python hook runs. docs/device_graphs.md describes it."""
