"""Records a process whose code is not edited: `NPU_PROBE`. docs/attach.md describes it."""
