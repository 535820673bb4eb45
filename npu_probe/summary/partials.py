"""What a device leaves of a tensor, a few numbers for each page and block, and how the host finishes them.

The host combines them in float64, which an NPU lacks.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from npu_probe.summary import definition
from npu_probe.summary.model import Summary

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *WIDE_UNSIGNED)
NO_FINGERPRINT = "no fingerprint: the device lacks exact 64-bit integer operators"

Arrays = list[NDArray[Any]]
Bytes = NDArray[np.uint8]


def has_arithmetic(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return not str(dtype).endswith("_x2")  # two values packed into each element
    return dtype in _INTEGERS


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass
class Partials:
    """Each list has an array for each piece of the tensor that was reduced at once."""

    low: Arrays = dataclasses.field(default_factory=list)  # least finite elements; of WIDE_UNSIGNED, as if signed
    high: Arrays = dataclasses.field(default_factory=list)
    counts: Arrays = dataclasses.field(default_factory=list)  # [NaN, not finite, left out] by page
    moments: Arrays = dataclasses.field(default_factory=list)  # [covered, masks] by page by [scale, sum, squares]
    sketch: Arrays = dataclasses.field(default_factory=list)  # page by bucket
    first_pages: list[int] = dataclasses.field(default_factory=list)  # of each array in `sketch`
    hashes: Arrays = dataclasses.field(default_factory=list)  # block by [sum of products, sum of words]
    left_out: Arrays = dataclasses.field(default_factory=list)  # the same, of one byte for each element

    def finish(self, dtype: torch.dtype, count: int, hashes_exactly: bool = True) -> Summary:
        summary = Summary(reason=f"{dtype_name(dtype)} has no arithmetic")
        if has_arithmetic(dtype):
            summary = self._statistics(dtype, count)
            summary.sketch = self._sketch()
        if not hashes_exactly:
            summary.reason = NO_FINGERPRINT
            return summary
        summary.fingerprint = _hash(self.hashes, count * dtype.itemsize)
        if summary.nan_count or summary.inf_count or summary.masked_count:
            summary.left_out = _hash(self.left_out, count)
        return summary

    def _sketch(self) -> bytes:
        total = np.zeros(definition.BUCKETS)
        for pages, first_page in zip(self.sketch, self.first_pages, strict=True):
            total += definition.finish_sketch(pages.astype(np.float64), first_page)
        return total.astype("<f4").tobytes()

    def _statistics(self, dtype: torch.dtype, count: int) -> Summary:
        counts = sum((part.astype(np.int64).sum(1) for part in self.counts), np.zeros(3, np.int64))
        nan, not_finite, left_out = counts.tolist()
        summary = Summary(
            norm=0.0, sketch_norm=0.0, nan_count=nan, inf_count=not_finite - nan, masked_count=left_out - not_finite
        )
        finite = count - not_finite
        if finite:
            moments = np.concatenate(self.moments, 1).tolist()
            norms = [math.hypot(*(scale * math.sqrt(squares) for scale, _, squares in pages)) for pages in moments]
            summary.sketch_norm, summary.norm = norms[0], math.hypot(*norms)
            mean = sum(scale * (total / finite) for pages in moments for scale, total, _ in pages)
            offset = 1 << (8 * dtype.itemsize - 1) if dtype in WIDE_UNSIGNED else 0
            summary.min = low = min(part.min().item() for part in self.low if part.size) + offset
            summary.max = high = max(part.max().item() for part in self.high if part.size) + offset
            summary.mean = float(min(max(mean, low), high))  # rounding can carry it past them
        return summary


def _hash(sums: Arrays, size: int) -> str:
    return definition.finish_fingerprint(np.concatenate([np.empty((0, 2), np.int64), *sums]), size)
