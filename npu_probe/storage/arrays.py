"""Saved tensors as float64 numbers, a chunk at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.errors import DumpError
from npu_probe.storage.records import Content
from npu_probe.storage.tensors import to_torch
from npu_probe.summary.definition import BUCKETS, unsketched
from npu_probe.summary.model import sketch_vector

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

    def rows(self, chosen: NDArray[np.bool_]) -> "Elements":
        """Only the chosen rows, of a tensor that has one for each element of `chosen`."""
        return self._replace(stored=self.stored.reshape(chosen.size, -1)[chosen.reshape(-1)].reshape(-1))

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


def readable(content: Content) -> Elements | None:
    """The same, and None also if its file is damaged, which the comparison reports."""
    try:
        return elements(content) if content.saved else None
    except DumpError:
        return None


def known_elements(content: Content) -> NDArray[np.float64] | None:
    """All elements, from the saved tensor or else from the sketch, which holds up to 64 of them one by one."""
    if (saved := readable(content)) is not None:
        return np.concatenate([saved.chunk(start) for start in range(0, saved.size + 1, CHUNK)])
    sketch = None if content.borrowed or content.summary.left_out else sketch_vector(content.summary)
    return None if sketch is None or content.size > BUCKETS else unsketched(sketch)[: content.size]
