"""A value in small: its histogram, and maps of where it differs from its reference, one for each two dimensions."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.explain.differences import Differences
from npu_probe.analysis.explain.where import beyond
from npu_probe.report.packing import cells, number
from npu_probe.storage.arrays import CHUNK, Elements, readable
from npu_probe.storage.records import Content

_BINS = 40
_MOST_CELLS = 64  # along one dimension
_MOST_DIMENSIONS = 5
_STANDS_OUT = 0.25  # of the largest difference


class Histogram(NamedTuple):
    """Counts of the finite elements, in equal bins."""

    low: float
    high: float
    target: list[int]
    reference: list[int] | None


class Face(NamedTuple):
    """A map over two dimensions, or one. A cell has its largest difference, as a share of the largest of all."""

    dims: list[int]
    counts: list[int]  # of cells along each
    cells: str


class Maps(NamedTuple):
    """All maps of one value."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    faces: list[Face]  # first the one over the dimensions that concentrate the error
    peak: float
    level: float  # a relative error; what is closer than this is left blank
    is_by_row: bool  # a difference is that of a whole row


def histogram(target: Content, reference: Content | None) -> Histogram | None:
    a = readable(target)
    if a is None or not a.size:
        return None
    b = None if reference is None else readable(reference)
    ranges = [_finite_range(side) for side in (a, b) if side is not None]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    low, high = (low, high) if low <= high else (0.0, 0.0)
    return Histogram(low, high, _counts(a, low, high), None if b is None else _counts(b, low, high))


def _finite_range(side: Elements) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for start in range(0, side.size, CHUNK):
        chunk = side.chunk(start)
        finite = np.isfinite(chunk)
        low, high = float(chunk.min(initial=low, where=finite)), float(chunk.max(initial=high, where=finite))
    return low, high


def _counts(side: Elements, low: float, high: float) -> list[int]:
    counts = np.zeros(_BINS, np.int64)
    span = high / 2 - low / 2  # halved, because the whole range of float64 overflows
    for start in range(0, side.size, CHUNK):
        chunk = side.chunk(start)
        chunk = chunk[np.isfinite(chunk)]
        shares = (chunk / 2 - low / 2) / span if span else np.full(chunk.size, 0.5)
        counts += np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(np.intp), minlength=_BINS)
    return [int(count) for count in counts]


def maps(apart: Differences, level: float) -> Maps | None:
    """None if nothing is further off than `level`."""
    folded = [(grid.dims, _folded(np.where(beyond(grid, level), grid.errors, 0))) for grid in apart.grids]
    if not any(array.any() for _, array in folded):
        return None
    peak = max(float(array.max(initial=0.0, where=np.isfinite(array))) for _, array in folded)
    faces: dict[tuple[int, ...], tuple[tuple[float, ...], Face]] = {}
    for dims, array in folded:
        shares = {axis: _share_that_stands_out(array, axis) for axis in range(array.ndim) if array.shape[axis] > 1}
        axes = sorted(sorted(shares, key=shares.__getitem__)[:_MOST_DIMENSIONS])
        for chosen in itertools.combinations(axes, min(2, len(axes))) if axes else ():
            flat, own = _largest_over(array, chosen), [dims[axis] for axis in chosen]
            order = math.prod(shares[axis] for axis in chosen), -max(own), -flat.size
            faces[tuple(own)] = order, Face(own, list(flat.shape), cells(flat / (peak or 1.0)))
    ordered = [face for _, face in sorted(faces.values(), key=lambda each: each[0])]
    is_by_row = len(apart.grids[0].dims) < len(apart.shape)
    return Maps(apart.names, apart.shape, ordered, number(peak * apart.unit), level, is_by_row) if ordered else None


def _folded(squares: NDArray[np.float32]) -> NDArray[np.float32]:
    """The largest, not the mean, so that one wrong element in millions still shows."""
    for axis, size in reversed(list(enumerate(squares.shape))):
        if size > _MOST_CELLS:
            squares = np.maximum.reduceat(squares, np.arange(_MOST_CELLS) * size // _MOST_CELLS, axis)
    return np.sqrt(squares)


def _largest_over(array: NDArray[np.float32], kept: tuple[int, ...]) -> NDArray[np.float32]:
    return np.asarray(array.max(tuple(axis for axis in range(array.ndim) if axis not in kept)))


def _share_that_stands_out(array: NDArray[np.float32], axis: int) -> float:
    """Of a dimension's cells. Where most do, the differences among them are chance."""
    profile = _largest_over(array, (axis,))
    share = float(np.mean(profile >= _STANDS_OUT * profile.max()))
    return share if share < 0.7 else 1.0
