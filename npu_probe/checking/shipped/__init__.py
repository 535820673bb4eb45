"""The references that come with npu_probe."""
