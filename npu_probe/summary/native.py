"""The C kernel, for tensors in host memory. Runs no torch operators.

Strides are in elements. The caller keeps the memory alive, and vouches that shape and stride lie within it.
Every function returns None where the kernel cannot help.
"""

import os

import torch

from npu_probe.summary.model import Summary

try:
    import npu_probe.summary._kernel as _kernel
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = os.environ.get("NPU_PROBE_NATIVE") != "0"

INSTRUCTION_SET = _kernel.select(False) if AVAILABLE else None  # "avx2" or "portable"

# In the order of Kind in csrc/kernel.h.
_KINDS = {
    dtype: kind
    for kind, dtype in enumerate(
        (
            *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool),
            *(torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64, torch.int64),
        )
    )
}


def summarize_memory(
    address: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> Summary | None:
    """The whole summary, in one read."""
    if not AVAILABLE:
        return None
    kind = _KINDS.get(dtype)
    if kind is not None:
        return _kernel.summarize(address, kind, shape, stride, Summary)
    if dtype.is_complex:
        return summarize_memory(address, dtype.to_real(), (*shape, 2), (*(2 * step for step in stride), 1))
    return None


def fingerprint_memory(address: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> str | None:
    """The summary's fingerprint alone, for any dtype."""
    return _kernel.fingerprint(address, dtype.itemsize, shape, stride) if AVAILABLE else None


def copy_memory(address: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> bytearray | None:
    """The elements' bytes in row-major order, for any dtype."""
    return _kernel.copy(address, dtype.itemsize, shape, stride) if AVAILABLE else None
