"""Moved to `npu_probe.config.values`."""

from npu_probe.config.values import Numbers, numbers

__all__ = ["Numbers", "numbers"]
