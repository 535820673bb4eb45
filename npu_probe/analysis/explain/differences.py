"""How far each element of a value is from the other run's, laid out as the target's code holds that value."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.distance import has_mask, is_reshaped, largest
from npu_probe.analysis.elementwise import distances
from npu_probe.analysis.judge.outcomes import Judgement
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.token_errors import TokenErrors, errors_of_sketches, on_shared_tokens, token_errors
from npu_probe.errors import DumpError
from npu_probe.layouts.derived import Derived
from npu_probe.layouts.tokens.rows import TokenRows, sketches_of
from npu_probe.layouts.tokens.shared import SharedTokens
from npu_probe.storage.arrays import CHUNK, Elements, known_elements, readable
from npu_probe.storage.records import Content
from npu_probe.summary.definition import MASK_BELOW
from npu_probe.summary.rows import FIELDS

MOST_CELLS = 2**25  # a larger tensor gets a cell for each row, since a cell takes some 25 bytes to locate an error
_LARGEST = 1e15  # in units, so that a square fits into float32

Shape = tuple[int, ...]
Squares = NDArray[np.float32]
Both = tuple[Content, Content]


class Grid(NamedTuple):
    """Squared norms over some dimensions of a value. A cell is one element, or all along the other dimensions."""

    dims: tuple[int, ...]
    errors: Squares  # of the difference; infinite where only one run has NaN, Inf or a mask
    sizes: Squares  # of the values; NaN where nothing was compared, as in padding or under a mask

    def emptied(self, dims: Iterable[int], shape: Shape) -> "Grid":
        return Grid(tuple(dims), np.zeros(shape, np.float32), np.full(shape, np.nan, np.float32))


class Differences(NamedTuple):
    """Those of one pair of values. The dumps say nothing about a dimension that is in no grid."""

    names: tuple[str, ...]  # of the dimensions
    shape: Shape
    grids: list[Grid]
    unit: float  # the grids count in multiples of this


def differences(
    measured: Measured, judgement: Judgement, target: Content, reference: Content, root: int | None
) -> Differences | None:
    """None if the dumps do not tell. `root` is the number of the model's call."""
    factors = measured.distances.factors(target, reference)
    tokens = measured.target.tokens() if isinstance(target, TokenRows) and measured.target.tokens else None
    pairs = ((mine, theirs) for mine, theirs in judgement.outcomes if mine and theirs)
    found = between(target, reference, pairs, factors, tokens.shared if tokens else None)
    is_padded = root in judgement.padded or measured.padding.has_rows_without_keys(root)
    if found and is_padded and found.shape == target.line.shape and not tokens:
        real = measured.padding.rows_of(root, target)
        for grid in found.grids:
            _leave_out(grid, real)
    return found


def between(
    target: Content,
    reference: Content,
    pairs: Iterable[Both] = (),
    factors: tuple[float, float] = (1.0, 1.0),
    tokens: SharedTokens | None = None,
) -> Differences | None:
    """Of two values, each times its factor. If the first is a part of a fused one, `pairs` hold the other parts."""
    if target.size < 2 or target.size != reference.size or is_reshaped(target, reference):
        return None
    summaries = zip((target.summary, reference.summary), factors, strict=True)
    unit = min((largest(each) * by for each, by in summaries if largest(each) and not has_mask(each)), default=1.0)
    scales = factors[0] / unit, factors[1] / unit
    try:
        if isinstance(target, TokenRows):
            return None if tokens is None else _by_position(tokens, target, reference, scales, unit)
        if isinstance(target, Derived) and target.origin is not None:
            return _in_whole(target.origin.whole, [(target, reference), *pairs], scales, unit)
        grids = _of_elements(target, reference, scales) or _of_sketches(target, reference, scales)
    except DumpError:  # which the comparison reports
        return None
    return _named(target.line.shape, grids, unit)


def nonfinite(content: Content) -> Differences | None:
    """For a single run: its NaN, or if it has none its Inf, as if the other run had finite numbers there."""
    saved, shape = readable(content), content.line.shape
    if saved is None or not 1 < content.size <= MOST_CELLS:
        return None
    is_odd = np.isnan if content.summary.nan_count else np.isinf
    odd = np.concatenate([is_odd(saved.chunk(start)) for start in range(0, saved.size, CHUNK)])
    errors = np.where(odd.reshape(*shape, -1).any(-1), np.float32(np.inf), np.float32(0))
    return _named(shape, [Grid(tuple(range(len(shape))), errors, np.ones_like(errors))], 1.0)


def _named(shape: Shape, grids: list[Grid], unit: float) -> Differences | None:
    return Differences(tuple(f"dim {dim}" for dim in range(len(shape))), shape, grids, unit) if grids else None


def _elements(content: Content) -> Elements | None:
    if (saved := readable(content)) is not None:
        return saved
    few = None if "complex" in content.line.dtype else known_elements(content)
    return None if few is None else Elements(few)


def _of_elements(target: Content, reference: Content, scales: tuple[float, float]) -> list[Grid]:
    a, b, shape = _elements(target), _elements(reference), target.line.shape
    if a is None or b is None or a.size != b.size:
        return []
    shape = shape if target.size <= MOST_CELLS else shape[:-1]
    if not 1 < math.prod(shape) <= MOST_CELLS:
        return []
    errors, sizes, counts = np.zeros((3, math.prod(shape)), np.float32)
    width, masks = a.size // errors.size, has_mask(target.summary) or has_mask(reference.summary)
    for start, x, y, apart in distances(a, b):
        is_out = [~np.isfinite(each) | (masks & (each <= MASK_BELOW)) for each in (x, y)]
        counted = ~(is_out[0] | is_out[1])
        agree = (apart == 0) | (masks & (x <= MASK_BELOW) & (y <= MASK_BELOW))
        with np.errstate(invalid="ignore", over="ignore"):
            x, y = x * scales[0], y * scales[1]
            apart = apart * scales[0] if scales[0] == scales[1] else np.abs(x - y)
        error = np.where(counted, _squared(apart), np.where(agree, 0, np.inf))
        size = np.where(counted, _squared(np.minimum(np.abs(x), np.abs(y))), 0)
        edges = np.arange(-(start % width), x.size, width).clip(0)  # where each cell begins in this chunk
        for total, terms in ((errors, error), (sizes, size), (counts, counted | ~agree)):
            total[start // width :][: edges.size] += terms if width == 1 else np.add.reduceat(terms, edges, dtype=float)
    sizes[counts == 0] = np.nan
    return [Grid(tuple(range(len(shape))), errors.reshape(shape), sizes.reshape(shape))]


def _squared(numbers: NDArray[np.float64]) -> Squares:
    return np.square(np.minimum(numbers, _LARGEST), dtype=np.float32)


def _of_rows(dims: tuple[int, ...], shape: Shape, rows: TokenErrors) -> Grid:
    errors = np.where(rows.has_other_gaps, np.float32(np.inf), _squared(rows.absolute))
    return Grid(dims, errors.reshape(shape), _squared(rows.norms).reshape(shape))


def _of_sketches(target: Content, reference: Content, scales: tuple[float, float]) -> list[Grid]:
    """Of four dimensions, the rows are sketched twice: by the second dimension, and by the third."""
    shape = target.line.shape
    if shape != reference.line.shape or len(shape) < 2 or not all(x.saved or x.rows for x in (target, reference)):
        return []
    if "complex" in target.line.dtype + reference.line.dtype:
        return []
    grids = []
    for dims in [(0, 1), (0, 2)] if len(shape) == 4 else [tuple(range(len(shape) - 1))]:
        a, b = (sketches_of(each, dims == (0, 2)).reshape(-1, 1, FIELDS) for each in (target, reference))
        grids.append(_of_rows(dims, tuple(shape[dim] for dim in dims), errors_of_sketches(a, b, scales)))
    return grids


def _leave_out(grid: Grid, real: NDArray[np.bool_] | None) -> None:
    """`real` has an element for each row that the leading dimensions make up, and is false for padding."""
    if real is None:
        return
    if real.ndim == 3 and len(grid.dims) == 2:
        real = real[:, 0] if grid.dims == (0, 2) else np.asarray(real.all(2))  # a head's sketch has all tokens
    elif real.ndim == 2 and grid.dims == (0, 2):
        real = np.asarray(real.all(1))
    for array, blank in ((grid.errors, 0), (grid.sizes, np.nan)):
        array.reshape(real.size, -1)[~real.reshape(-1)] = blank


def _in_whole(whole: Content, pairs: Sequence[Both], scales: tuple[float, float], unit: float) -> Differences | None:
    """For a value that alignment has cut out of a recorded one, or turned."""
    shape, found = whole.line.shape, None
    for mine, theirs in dict.fromkeys(pairs):
        origin = mine.origin if isinstance(mine, Derived) else None
        if origin is None or origin.whole is not whole or whole.size > MOST_CELLS:
            continue
        for grid in _of_elements(mine, theirs, scales):
            found = found or grid.emptied(range(len(shape)), shape)
            origin.put(found.errors, grid.errors)
            origin.put(found.sizes, grid.sizes)
    return found and _named(shape, [found], unit)


def _by_position(
    shared: SharedTokens, target: TokenRows, reference: Content, scales: tuple[float, float], unit: float
) -> Differences | None:
    """For runs that were aligned by their tokens, whose own layouts differ from call to call."""
    if (both := on_shared_tokens(target, reference)) is None:
        return None
    sequences = np.array([shared.place_of(token)[0] for token in range(len(shared))])
    lengths = int(sequences.max()) + 1, int(shared.positions.max()) + 1
    if both[0].saved and both[1].saved and math.prod((*lengths, *target.features)) <= MOST_CELLS:
        grids = _of_elements(*both, scales)
    else:
        rows = token_errors(*both, scales)
        grids = [_of_rows((0, 1), (1, len(shared)), rows)] if rows else []
    if not grids:
        return None
    placed = grids[0].emptied(grids[0].dims, (*lengths, *grids[0].errors.shape[2:]))
    present = functools.reduce(np.logical_and, (x.present for x in both if isinstance(x, TokenRows)))
    for array, by_token in zip(placed[1:], grids[0][1:], strict=True):  # a run may have a token several times
        np.fmax.at(array, (sequences[present], shared.positions[present]), by_token[0, present])
    axes = target.parts[0].axes
    names = "sequence", "position", *(f"dim {dim}" for dim in axes.order[axes.leading :])
    return Differences(names, (*lengths, *target.features), [placed], unit)
