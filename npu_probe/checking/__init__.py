"""Judges one operator call against a float64 run on the CPU, for `npu-probe replay` and `task="check"`."""
