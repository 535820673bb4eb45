"""Measures of two values that need every element: those of the tables, and the report's pictures."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.storage.arrays import CHUNK, Elements, readable
from npu_probe.storage.records import Content

Floats = NDArray[np.float64]


class Measures(NamedTuple):
    cosine: float | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None  # over the elements whose reference is not 0
    share_equal: float | None = None
    first_difference: str | None = None  # an index, such as "[0, 3]"
    share_within_thousandth: float | None = None
    share_within_hundredth: float | None = None


ALL_EQUAL = Measures(1.0, 0.0, 0.0, 1.0, None, 1.0, 1.0)


def distances(a: Elements, b: Elements) -> Iterator[tuple[int, Floats, Floats, Floats]]:
    """Each chunk's start, its elements, and |a - b|: 0 where both are NaN or the same infinity, else infinite there."""
    for start in range(0, a.size, CHUNK):
        x, y = a.chunk(start), b.chunk(start)
        with np.errstate(invalid="ignore", over="ignore"):
            distance = np.abs(x - y)
        distance[np.isnan(distance)] = math.inf
        distance[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        if a.stored.dtype == b.stored.dtype and a.stored.dtype.kind in "iu" and not a.is_bfloat16:
            unequal = a.stored[start : start + CHUNK] != b.stored[start : start + CHUNK]
            distance = np.maximum(distance, unequal)  # float64 cannot tell large integers apart
        yield start, x, y, distance


def measure(target: Content, reference: Content) -> Measures | None:
    """None unless both tensors were saved, with the same number of elements."""
    if not (target.saved and reference.saved):
        return None
    a, b = readable(target), readable(reference)
    if a is None or b is None or a.size != b.size:
        return None
    if not a.size:
        return ALL_EQUAL
    # Products of float64 values can overflow or vanish, so they are taken in units of the largest value.
    units = [max(abs(each.summary.min or 0), abs(each.summary.max or 0)) or 1.0 for each in (target, reference)]
    products, counts = np.zeros(3), np.zeros(3)
    largest = largest_relative = 0.0
    first = None
    for start, x, y, distance in distances(a, b):
        differs = distance > 0
        if first is None and differs.any():
            first = start + int(differs.argmax())
        with np.errstate(all="ignore"):
            relative = np.where(differs, np.where(np.isinf(distance), math.inf, distance / np.abs(y)), 0.0)
        largest = max(largest, float(distance.max()))
        largest_relative = max(largest_relative, float(relative.max(initial=0.0, where=y != 0)))
        counts += [np.count_nonzero(relative <= limit) for limit in (0, 1e-3, 1e-2)]
        finite = np.isfinite(x) & np.isfinite(y)
        x, y = x[finite] / units[0], y[finite] / units[1]
        products += [np.einsum("i,i->", *pair) for pair in ((x, y), (x, x), (y, y))]
    if first is None:
        return ALL_EQUAL
    index = [int(each) for each in np.unravel_index(first * target.size // a.size, target.line.shape)]
    norms = math.sqrt(products[1] * products[2])
    cosine = float(np.clip(products[0] / norms, -1, 1)) if norms else None
    equal, thousandth, hundredth = (counts / a.size).tolist()
    return Measures(cosine, largest, largest_relative, equal, str(index), thousandth, hundredth)


def estimated_cosine(target: Content, reference: Content, distance: float) -> float | None:
    """By the law of cosines, from the two norms and the estimated distance."""
    a, b = target.summary.sketch_norm, reference.summary.sketch_norm
    if not a or not b or not math.isfinite(distance):
        return None
    return max(-1.0, min(1.0, (a / b + b / a - distance / a * distance / b) / 2))
