"""Moved to `npu_probe.config.files`."""

from npu_probe.config.files import read_mapping

__all__ = ["read_mapping"]
