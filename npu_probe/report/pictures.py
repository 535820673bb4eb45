"""A saved tensor in small: its histogram, and a map of where it differs from its reference."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.elementwise import distances
from npu_probe.storage.arrays import CHUNK, Elements, readable
from npu_probe.storage.records import Content

_BINS = 40
_MOST_ROWS, _MOST_COLUMNS = 16, 64
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


class Picture(NamedTuple):
    low: float
    high: float
    target: list[int]
    reference: list[int] | None
    cells: str = ""  # a digit each: its largest difference in 14ths of `peak`, or "f" for NaN and Inf
    columns: int = 0
    peak: float = 0.0
    axes: str = ""


def picture(target: Content, reference: Content | None) -> Picture | None:
    """With no reference, the map shows NaN and Inf."""
    a = readable(target)
    if a is None or not a.size:
        return None
    b = None if reference is None else readable(reference)
    b = b if b is not None and b.size == a.size else None
    sides = [a] if b is None else [a, b]
    ranges = [_finite_range(side) for side in sides]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    low, high = (low, high) if low <= high else (0.0, 0.0)
    drawn = Picture(low, high, _histogram(a, low, high), None if b is None else _histogram(b, low, high))
    if b is None and not (target.summary.nan_count or target.summary.inf_count):
        return drawn
    shape = [size for size in target.line.shape if size != 1] or [1]
    width = shape[-1] * a.size // target.size  # a complex number is two elements
    grid = _largest_per_cell(a, b, width)
    peak = float(grid.max(initial=0.0, where=np.isfinite(grid)))
    levels = np.where(np.isfinite(grid), np.ceil(grid / (peak or 1.0) * 14), 15).astype(np.intp)
    axes = f"{a.size // width:,} rows ↓, last dimension {shape[-1]:,} →"
    return drawn._replace(cells=_DIGITS[levels].tobytes().decode(), columns=grid.shape[1], peak=peak, axes=axes)


def _finite_range(side: Elements) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for start in range(0, side.size, CHUNK):
        chunk = side.chunk(start)
        finite = np.isfinite(chunk)
        low, high = float(chunk.min(initial=low, where=finite)), float(chunk.max(initial=high, where=finite))
    return low, high


def _histogram(side: Elements, low: float, high: float) -> list[int]:
    counts = np.zeros(_BINS, np.int64)
    span = high / 2 - low / 2  # halved, because the whole range of float64 overflows
    for start in range(0, side.size, CHUNK):
        chunk = side.chunk(start)
        chunk = chunk[np.isfinite(chunk)]
        shares = (chunk / 2 - low / 2) / span if span else np.full(chunk.size, 0.5)
        counts += np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(np.intp), minlength=_BINS)
    return [int(count) for count in counts]


def _largest_per_cell(a: Elements, b: Elements | None, width: int) -> NDArray[np.float64]:
    """The largest, not the mean, so that one wrong element in millions still shows."""
    height = a.size // width
    rows, columns = min(height, _MOST_ROWS), min(width, _MOST_COLUMNS)
    grid = np.zeros(rows * columns)
    for start, x, _, distance in distances(a, b or a):
        distance = np.where(np.isfinite(x), 0.0, math.inf) if b is None else distance
        row, column = np.divmod(np.arange(start, start + x.size), width)
        np.maximum.at(grid, row * rows // height * columns + column * columns // width, distance)
    return grid.reshape(rows, columns)
