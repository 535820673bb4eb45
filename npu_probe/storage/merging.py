"""Puts the parts that the ranks have recorded together, into figures of whole parameters."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.config import QUANTITIES
from npu_probe.storage.metrics import (
    INFS,
    MAX,
    MEAN,
    MIN,
    NANS,
    NORM,
    UNCLIPPED,
    Floats,
    Metric,
    Part,
    Sheet,
    Sheets,
)
from npu_probe.storage.reader import Run

Indices = NDArray[np.intp]
Cut = tuple[tuple[int, ...], int]  # where a part starts, and how many elements it has
Key = tuple[Metric, int | None]  # and the rank, if each has data of its own
_OWN = QUANTITIES[:3]


class Row(NamedTuple):
    """One copy of a tensor, made of one part or several. Where ranks hold replicas, a metric has several copies."""

    metric: Metric
    owner: int | None  # the rank, if each has data of its own
    shape: tuple[int, ...]
    dtype: str
    ranks: tuple[int, ...]  # for each part: who holds it, where it lies, and its place among all parts of the step
    cuts: tuple[Cut, ...]
    sources: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.cuts)

    @property
    def partial(self) -> bool:
        return self.size != math.prod(self.shape)


class _Held(NamedTuple):
    part: Part
    rank: int
    source: int

    @property
    def cut(self) -> Cut:
        offsets = self.part.shard.offsets if self.part.shard else ()
        return offsets if any(offsets) else (), math.prod(self.part.shape)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.part.shard.global_shape if self.part.shard else self.part.shape


class Layout:
    """Which parts make which rows. Most steps share one, so what follows from it is worth remembering."""

    def __init__(self, parts: dict[int, list[Part]]) -> None:
        self.parts = parts
        found: dict[Key, list[_Held]] = defaultdict(list)
        sources = itertools.count()
        for rank, held in parts.items():
            for part in held:
                is_own = part.metric.quantity in _OWN or (part.shard is not None and part.shard.kind == "partial")
                found[part.metric, rank if is_own else None].append(_Held(part, rank, next(sources)))
        self.rows: list[Row] = []
        self.copies: dict[Key, range] = {}
        for key, holders in sorted(found.items(), key=lambda item: item[0][0].stage):
            first = len(self.rows)
            self.rows += [_row(*key, copy) for copy in _copies(holders)]
            self.copies[key] = range(first, len(self.rows))
        self.partial = np.array([row.partial for row in self.rows], bool)
        self.sources = np.array([source for row in self.rows for source in row.sources], np.intp)
        self.sizes = np.array([size for row in self.rows for _, size in row.cuts], float)
        self.starts = np.cumsum([0, *(len(row.sources) for row in self.rows)])[:-1]
        counts = np.array([len(each) for each in self.copies.values()], np.intp)
        self.groups, self.group_ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - 1
        self._masks: dict[tuple[str, ...], NDArray[np.bool_]] = {}

    def of(self, *quantities: str) -> NDArray[np.bool_]:
        if quantities not in self._masks:
            self._masks[quantities] = np.array([row.metric.quantity in quantities for row in self.rows], bool)
        return self._masks[quantities]


def _copies(holders: list[_Held]) -> Iterator[list[_Held]]:
    """The n-th copy takes the n-th replica of each part."""
    replicas: dict[Cut, list[_Held]] = defaultdict(list)
    for held in [each for each in holders if each.cut[1]] or holders[:1]:
        if held.cut[1] == math.prod(held.whole_shape):
            yield [held]
        else:
            replicas[held.cut].append(held)
    for number in range(max(map(len, replicas.values()), default=0)):
        yield [same[number % len(same)] for _, same in sorted(replicas.items())]


def _row(metric: Metric, owner: int | None, copy: list[_Held]) -> Row:
    ranks, cuts, sources = zip(*((held.rank, held.cut, held.source) for held in copy), strict=True)
    return Row(metric, owner, copy[0].whole_shape, copy[0].part.dtype, ranks, cuts, sources)


class Table:
    """One step of all ranks. The arrays have a line for each of `rows`."""

    def __init__(self, step: int, layout: Layout, sheets: list[Sheet]) -> None:
        self.step, self.layout, self.rows, self._sheets = step, layout, layout.rows, sheets
        self.skipped = any(sheet.skipped for sheet in sheets)
        self.loss_scale = next((sheet.loss_scale for sheet in sheets if sheet.loss_scale is not None), None)
        self.computed_in = next((sheet.computed_in for sheet in sheets if sheet.computed_in), None)
        self._of_parts = np.concatenate([sheet.figures for sheet in sheets])
        self.figures = _merged(self._of_parts[layout.sources], layout)
        self.nonfinite = (self.figures[:, NANS] > 0) | (self.figures[:, INFS] > 0)

    @cached_property
    def once(self) -> Indices:
        """One row for each set of replicas. Should they differ, the worst: non-finite, or else the largest."""
        if len(self.layout.copies) == len(self.rows):
            return self.layout.group_ends
        norms = np.where(np.isnan(self.figures[:, NORM]), -1, self.figures[:, NORM])
        order = np.lexsort((norms, ~self.layout.partial, self.nonfinite, self.layout.groups))
        return order[self.layout.group_ends]

    @cached_property
    def overflow(self) -> NDArray[np.bool_]:
        """What is non-finite only because the loss scaler tried too large a scale, and took the step back."""
        excused = self.skipped and self.loss_scale is not None
        return self.nonfinite & ~self.layout.of("param", "exp_avg", "exp_avg_sq") & excused

    @cached_property
    def sketches(self) -> Floats:
        parts = np.concatenate([sheet.sketches for sheet in self._sheets])[self.layout.sources]
        return parts if len(parts) == len(self.rows) else np.add.reduceat(parts, self.layout.starts)

    @cached_property
    def fingerprints(self) -> list[tuple[str | None, ...]]:
        """Those of each row's parts."""
        parts = [each for sheet in self._sheets for each in sheet.fingerprints]
        return [tuple([parts[source] for source in row.sources]) for row in self.rows]

    @cached_property
    def histograms(self) -> dict[int, NDArray[np.int64]]:
        """By row."""
        parts: dict[int, NDArray[np.int64]] = {}
        first = 0
        for sheet in self._sheets:
            parts |= {first + at: np.array(counts) for at, counts in sheet.histograms.items()}
            first += len(sheet.parts)
        rows = enumerate(self.rows if parts else ())
        complete = ((at, row.sources) for at, row in rows if all(source in parts for source in row.sources))
        return {at: np.sum([parts[source] for source in sources], axis=0) for at, sources in complete}

    def matching(self, pattern: str | None) -> list[int]:
        rows: list[int] = self.once.tolist()
        return rows if pattern is None else [at for at in rows if self.rows[at].metric.matches(pattern)]

    def holder(self, at: int) -> int:
        """The rank with a row's first non-finite part, or else with its first part."""
        row = self.rows[at]
        return row.ranks[int((self._of_parts[list(row.sources), NANS : INFS + 1] > 0).any(1).argmax())]


def _merged(parts: Floats, layout: Layout) -> Floats:
    if len(parts) == len(layout.rows):
        return parts
    starts, merged = layout.starts, np.empty((len(layout.rows), parts.shape[1]))
    finite = layout.sizes - parts[:, NANS] - parts[:, INFS]  # NaN where a part was not measured
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        merged[:, NORM] = np.hypot.reduceat(np.where(finite == 0, 0, parts[:, NORM]), starts)
        merged[:, UNCLIPPED] = np.hypot.reduceat(parts[:, UNCLIPPED], starts)
        count = np.add.reduceat(finite, starts)
        merged[:, MEAN] = np.add.reduceat(np.where(finite == 0, 0, parts[:, MEAN]) * finite, starts) / count
    merged[:, MIN], merged[:, MAX] = np.fmin.reduceat(parts[:, MIN], starts), np.fmax.reduceat(parts[:, MAX], starts)
    merged[:, NANS : INFS + 1] = np.add.reduceat(np.nan_to_num(parts[:, NANS : INFS + 1]), starts)
    # With a part that was not measured, all that is known is the NaN and Inf in the others.
    unknown = np.isnan(count)
    merged[unknown, :NANS] = np.nan
    merged[unknown & ~merged[:, NANS : INFS + 1].any(1), NANS : INFS + 1] = np.nan
    return merged


class Tables:
    """Reads a monitored run, a step at a time. Only with `sketched` do tables have sketches and fingerprints."""

    def __init__(self, run: Run, ranks: Iterable[int] | None = None, sketched: bool = False) -> None:
        self._readers = {rank: Sheets(run, rank, sketched) for rank in (run.ranks if ranks is None else ranks)}
        self._layout = Layout({})

    def read(self, step: int) -> Table | None:
        """None if the step has no metric."""
        read = ((rank, reader.read(step)) for rank, reader in self._readers.items())
        sheets = {rank: sheet for rank, sheet in read if sheet is not None and sheet.parts}
        if not sheets:
            return None
        parts = {rank: sheet.parts for rank, sheet in sheets.items()}
        if parts != self._layout.parts:
            self._layout = Layout(parts)
        return Table(step, self._layout, list(sheets.values()))

    def each(self, steps: Iterable[int]) -> Iterator[Table]:
        return filter(None, map(self.read, steps))
