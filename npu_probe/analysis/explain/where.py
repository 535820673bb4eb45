"""`Culprit.where`: for each dimension of the wrong value, the ranges of indices that hold its error.

An index is wrong if the slice at it is further off than rounding explains, or if one element in it is far off. The
dimension with the smallest share of wrong indices is settled first, and the others within those indices alone.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis import thresholds
from npu_probe.analysis.distance import Special
from npu_probe.analysis.explain.dataflow import Dataflow
from npu_probe.analysis.explain.differences import Differences, Grid, differences, nonfinite
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.result import Culprit, Extent
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Content, Record, Value

MOST_RANGES = 64  # of one dimension; beyond these, the nearest are joined
Marks = NDArray[np.bool_]


def with_where(facts: Facts, finding: Finding, culprit: Culprit) -> Culprit:
    """With the ranges in the culprit's result, or if that is wrong all over, in a value that it is part of."""
    is_of_update = finding.evidence is Evidence.UPDATE and finding.distance.special is not Special.NONFINITE
    if is_of_update or finding.evidence is Evidence.WINDOW or finding.value is None or finding.other is None:
        return culprit
    found, size = culprit, 0
    for record, value, other in _witnesses(facts, finding, culprit):
        if value.content.size <= size:
            continue
        apart = differences(facts.measured, facts.judgement, value.content, other.content, record.root)
        where = apart and locate(apart, rounding_level(facts.measured, value, finding.allowed, finding.input_error))
        if where and (not size or any(extent.is_part for extent in where)):
            found = replace(culprit, where=where, tensor=tensor_name(value), tensor_call=record.name)
            size = value.content.size
        if where and any(extent.is_part for extent in where):
            break
    return found


def _witnesses(facts: Facts, finding: Finding, culprit: Culprit) -> Iterator[tuple[Record, Value, Value]]:
    """The named operator's result, the value that was blamed, and the tensors that this was then written into."""
    pair = facts.pairs.get(facts.operators.get(culprit.name, finding.record))
    if pair and pair.target is not finding.record and pair.certain and not finding.parameter:
        results = [(value, other) for value, other in pair.outputs if value and other]
        if results:
            yield pair.target, *max(results, key=lambda port: facts.error([port]))
    yield finding.record, *finding.values
    if finding.record.kind != "op" or finding.at_input:
        return
    wholes = _wholes(facts.dataflow, finding.values[0].content)
    for pair in facts.pairs.values() if wholes else ():
        for value, other in (*pair.inputs, *pair.outputs):
            if value and other and value.content in wholes:
                yield pair.target, value, other


def _wholes(flow: Dataflow, blamed: Content) -> set[Content]:
    """The larger values that hold it, such as a tensor into whose slice it was written."""
    written = (v.content for op in flow.readers(blamed) if op.kind == "op" for v in op.outputs if v.written)
    return {each for part in (blamed, *written) for each in flow.shown_in(part) if each.size > blamed.size}


def with_nonfinite(culprit: Culprit, records: Sequence[Record]) -> Culprit:
    """For a single run: with the ranges that hold the NaN or Inf which the culprit made, or was given.

    If they are all over its result, these are the ranges in a value that the result is part of.
    """
    found, size = culprit, 0
    for record, value in _nonfinite_witnesses(culprit, records):
        apart = nonfinite(value.content) if value.content.size > size else None
        where = apart and locate(apart, 0.0)
        is_part = any(extent.is_part for extent in where or ())
        if where and (is_part or not size):
            found = replace(culprit, where=where, tensor=tensor_name(value), tensor_call=record.name)
        if is_part:
            break
        size = value.content.size if where else size
    return found


def _nonfinite_witnesses(culprit: Culprit, records: Sequence[Record]) -> Iterator[tuple[Record, Value]]:
    """The culprit's value with NaN, or else Inf, and the tensors that this was then written into."""
    call = next((record for record in records if record.name == culprit.name), None)
    is_given = culprit.cause in ("input", "weight")
    values = [] if call is None else call.inputs if is_given else call.outputs
    odd = (value for value in values if (value.nan_count or value.inf_count) and value.content.saved)
    blamed = min(odd, key=lambda value: not value.nan_count, default=None)
    if call is None or blamed is None:
        return
    yield call, blamed
    wholes = _wholes(Dataflow(records), blamed.content) if call.kind == "op" and not is_given else ()
    for record in records if wholes else ():
        for value in (*record.inputs, *record.outputs):
            if value.content in wholes and bool(value.nan_count) == bool(blamed.nan_count):
                yield record, value


def tensor_name(value: Value) -> str:
    """That of a parameter or buffer, or else its path."""
    name = value.name if value.role in ("parameter", "buffer") and value.name else value.path
    return re.sub(r"\[\d+:\d+\]", "", name)  # the rows that a part of a fused weight has


def rounding_level(measured: Measured, value: Value, allowed: float, input_error: float = 0.0) -> float:
    """The relative error that rounding explains in a value. `allowed` is the judge's figure, which may be missing."""
    if measured.exact or is_discrete(value.dtype):
        return 0.0
    usual = thresholds.FORWARD_MARGIN * (input_error + measured.precision.unit)
    return min(allowed if 0 < allowed < math.inf else usual, thresholds.LEAST_CEILING)


def locate(apart: Differences, level: float) -> tuple[Extent, ...] | None:
    """An extent for each dimension. None if no index is further off than `level`, a relative error, explains."""
    wrong: dict[int, Marks] = {}
    for grid in apart.grids:
        if np.isnan(grid.sizes).all():
            continue
        depth = math.prod(apart.shape) // grid.errors.size
        for dim, marks in _narrowed(grid, level, depth).items():
            wrong[dim] = marks | wrong.get(dim, False)
    if not wrong:
        return None
    return tuple(
        Extent(name, size, _ranges(wrong[dim]), int(wrong[dim].sum())) if dim in wrong else Extent(name, size)
        for dim, (name, size) in enumerate(zip(apart.names, apart.shape, strict=True))
    )


def beyond(grid: Grid, level: float) -> Marks:
    """The cells that are off by more than this share of their own size, their row's and the whole's."""
    sizes = np.nan_to_num(grid.sizes)
    counts = np.count_nonzero(sizes, axis=-1, keepdims=True)
    rows = sizes.sum(-1, np.float64, keepdims=True) / np.maximum(counts, 1)
    usual = np.median(rows[rows > 0]) if rows.any() else 1.0
    np.maximum(sizes, np.maximum(rows, usual).astype(np.float32), out=sizes)
    sizes *= level**2
    return grid.errors > sizes


def _narrowed(grid: Grid, level: float, depth: int) -> dict[int, Marks]:
    """The wrong indices of each dimension, or nothing. A cell stands for `depth` elements."""
    arrays = (
        grid.errors,
        np.nan_to_num(grid.sizes),
        ~np.isnan(grid.sizes),
        beyond(grid, thresholds.WRONG_ELEMENT * level),
    )
    settled: dict[int, Marks] = {}
    open_axes = list(range(len(grid.dims)))
    while open_axes:
        marks = {axis: _wrong_indices(_profiles(arrays, axis), level, depth) for axis in open_axes}
        shares = {axis: float(each.mean()) for axis, each in marks.items() if each.any()}
        if not (shares or settled):
            return {}
        axis = min(shares, key=shares.__getitem__, default=open_axes[0])
        if shares.get(axis, 1.0) == 1.0:
            return settled | {grid.dims[each]: np.ones(grid.errors.shape[each], bool) for each in open_axes}
        settled[grid.dims[axis]] = marks[axis]
        open_axes.remove(axis)
        arrays = tuple(each.compress(marks[axis], axis) for each in arrays)  # type: ignore[assignment]
    return settled


def _profiles(arrays: tuple[NDArray[np.generic], ...], axis: int) -> list[NDArray[np.float64]]:
    others = tuple(each for each in range(arrays[0].ndim) if each != axis)
    return [np.asarray(array.sum(others, np.float64)) for array in arrays]


def _wrong_indices(profiles: list[NDArray[np.float64]], level: float, depth: int) -> Marks:
    """From sums over each slice: of the squares, of the cells that were compared, and of those that are far off."""
    errors, sizes, counts, far = profiles
    errors, sizes = errors / np.maximum(counts, 1), sizes / np.maximum(counts, 1)
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    relative = np.sqrt(errors / np.maximum(sizes, usual))  # a small slice holds the rounding of terms that cancelled
    with np.errstate(divide="ignore", invalid="ignore"):
        own = np.nan_to_num(np.sqrt(errors / sizes), posinf=math.inf)
    least = thresholds.WRONG_TOKEN * level
    worst = float(relative.max())
    bar = max(least, min(thresholds.SLICE_OF_WORST * worst, thresholds.CERTAIN_MARGIN * level))
    if _rms(relative[(relative <= bar) & (counts > 0)]) > least:
        bar = least
    wrong = (relative > bar) | (far > 0)
    if not wrong.any():
        return wrong
    # A neighbour that is too small to count by itself is wrong too, if it is as far off for its own size.
    wrong = _grown(wrong, own > max(bar, min(float(np.median(own[wrong])), 1.0) / 4))
    right = ~wrong & (counts > 0)
    typical = float(np.median(relative[wrong]))
    elements = float(np.median(counts[wrong])) * depth
    calm = float(relative[right].max(initial=least))
    by_chance = min(1.0, 1.65 * calm / typical) ** elements  # that so few normal errors all are as small as that
    is_clear = thresholds.WRONG_CONTRAST * _rms(relative[right]) < typical and right.sum() > 2 * by_chance * wrong.size
    return wrong if is_clear else np.ones_like(wrong)


def _rms(numbers: NDArray[np.float64]) -> float:
    return math.sqrt(np.square(numbers).mean()) if numbers.size else 0.0


def _grown(seeds: Marks, possible: Marks) -> Marks:
    """The seeds, and each run of possible indices that touches one."""
    either = seeds | possible
    runs = np.cumsum(~either)
    return either & (np.bincount(runs, seeds)[runs] > 0)


def _ranges(marks: Marks) -> tuple[tuple[int, int], ...]:
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False))
    firsts, lasts = edges[::2], edges[1::2] - 1
    gaps = np.sort(np.argsort(lasts[:-1] - firsts[1:], kind="stable")[: MOST_RANGES - 1])  # the widest
    return tuple(zip(firsts[np.append(0, gaps + 1)].tolist(), lasts[np.append(gaps, -1)].tolist(), strict=True))
