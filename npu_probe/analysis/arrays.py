"""Saved tensors as float64 numbers, a chunk at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.storage.records import Content
from npu_probe.storage.tensors import to_torch

CHUNK = 2**18
_REAL_PART = {"complex32": "float16", "complex64": "float32", "complex128": "float64", "bool": "uint8"}
_NUMPY_TYPES = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)} | {
    f"float{bits}" for bits in (16, 32, 64)
}


class Elements(NamedTuple):
    stored: NDArray[Any]
    is_bfloat16: bool = False  # NumPy lacks it, so `stored` holds its bits

    @property
    def size(self) -> int:
        return self.stored.size

    def chunk(self, start: int) -> NDArray[np.float64]:
        part = self.stored[start : start + CHUNK]
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return ((part.astype(np.uint32) << 16).view(np.float32) if self.is_bfloat16 else part).astype(np.float64)


def elements(content: Content) -> Elements | None:
    """In row-major order, a complex number as two. None if it was not saved, or its dtype has no arithmetic."""
    raw = content.raw()
    if raw is None:
        return None
    dtype = _REAL_PART.get(content.line.dtype, content.line.dtype)
    if dtype == "bfloat16":
        return Elements(raw.view(np.uint16), is_bfloat16=True)
    if dtype.startswith("float8"):
        return Elements(to_torch(raw, dtype, (raw.size,)).float().numpy())
    return Elements(raw.view(dtype)) if dtype in _NUMPY_TYPES else None
