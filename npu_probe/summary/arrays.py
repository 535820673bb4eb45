"""The summary of elements that lie in a NumPy array. With the C kernel, it needs no torch."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_probe.summary.model import Summary

try:
    import npu_probe.summary._kernel as _kernel
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = os.environ.get("NPU_PROBE_NATIVE") != "0"

INSTRUCTION_SET = _kernel.select("avx512") if AVAILABLE else None  # or else "avx2" or "portable"

# In the order of Kind in csrc/kernel.h.
KIND_NAMES = (
    *("float32", "bfloat16", "float16", "float64", "bool"),
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
)


def summarize_array(array: NDArray[Any], dtype: str) -> Summary | None:
    """Of elements that have the bits of this torch dtype. None where the kernel cannot help."""
    if not AVAILABLE or dtype not in KIND_NAMES:
        return None
    flat = np.ascontiguousarray(array).reshape(-1)
    return _kernel.summarize(flat.ctypes.data, flat.nbytes, 0, KIND_NAMES.index(dtype), flat.shape, (1,), Summary)
