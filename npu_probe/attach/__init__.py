"""Records a process whose code is not edited: `NPU_PROBE`. docs/reference/recording.md describes it."""
