"""Folds a monitored run into buckets of steps. A bucket keeps each figure's extremes, and the steps that had them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_probe.storage.format import HISTOGRAM_BINS
from npu_probe.storage.merging import Indices, Layout, Table
from npu_probe.storage.metrics import FIGURES, INFS, MAX, MEAN, MIN, NANS, NORM, UNCLIPPED, Floats, Metric

Series = tuple[Metric, int | None]  # with the rank, if each has data of its own
NEVER: Series = Metric("", ""), None  # absent from every step, and so the past of a series that starts late
WHOLE: Series = Metric("", "whole"), None  # the gradient of the model
_DRAWN = [UNCLIPPED, NORM, MAX, MIN, MEAN]
FIGURE_NAMES = [FIGURES[figure] for figure in _DRAWN]
EVENTS = ("nonfinite", "overflow", "skipped", "unmeasured", "absent", "masked", "partial")  # in falling concern
NONFINITE, OVERFLOW, SKIPPED, UNMEASURED, ABSENT, MASKED, PARTIAL = range(len(EVENTS))

MOST_BUCKETS, FEWEST_BUCKETS = 500, 25
_MOST_CELLS, _MOST_HISTOGRAMS = 150_000, 40_000  # series times buckets; a cell packs into about 25 bytes
_ROUNDING = 1 << 11  # 12 bits of a mantissa are enough for the four digits that are shown


class Buckets:
    """How the steps of a page are grouped. Histograms are large, so several buckets may share one."""

    def __init__(self, steps: int, series: int) -> None:
        most = min(MOST_BUCKETS, max(FEWEST_BUCKETS, _MOST_CELLS // max(series, 1)))
        self.width = math.ceil(steps / most) or 1
        self.count = math.ceil(steps / self.width)
        self.histogram_width = self.width * (math.ceil(self.count * series / _MOST_HISTOGRAMS) or 1)
        self.histogram_count = math.ceil(steps / self.histogram_width)


class Trends:
    """Is given each step in order, with its position among the steps of the page."""

    def __init__(self, buckets: Buckets) -> None:
        self.series = {NEVER: 0, WHOLE: 1}
        self.first: dict[int, tuple[int, int, Metric]] = {}  # of each event: step, rank and metric
        self._buckets = buckets
        self._extremes = np.full((2, buckets.count, 2, len(_DRAWN)), np.nan, np.float32)  # lowest, highest
        self._extremes_at = np.zeros(self._extremes.shape, np.uint32)  # counted from the start of the bucket
        self._events = np.zeros((2, buckets.count, 2, len(EVENTS)), np.uint32)  # how often, first at
        self._histograms: dict[int, NDArray[np.float32]] = {}
        self._layout: Layout | None = None
        self._places: Indices = np.zeros(0, np.intp)

    def add(self, position: int, table: Table | None) -> None:
        if table is not None and table.layout is not self._layout:
            self._adopt(table.layout)
        figures = np.full((len(self.series), len(_DRAWN)), np.nan, np.float32)
        events = np.zeros((len(self.series), len(EVENTS)), bool)
        events[:, ABSENT] = True
        with np.errstate(over="ignore"):
            if table is not None:
                self._read(table, figures, events)
                self._add_histograms(position, table)
        bucket, offset = divmod(position, self._buckets.width)
        for side, is_within in enumerate((np.greater_equal, np.less_equal)):
            beyond = ~(is_within(figures, self._extremes[side, bucket]) | np.isnan(figures))
            np.copyto(self._extremes[side, bucket], figures, where=beyond)
            np.copyto(self._extremes_at[side, bucket], offset, where=beyond)
        counts, first_at = self._events[:, bucket]
        np.copyto(first_at, offset, where=events & (counts == 0))
        counts += events

    def planes(self, rows: Sequence[Series]) -> NDArray[np.uint32]:
        """[plane, row, bucket], in the order that series.js reads. Highs are XORed with lows, which packs better."""
        places = [self.series.get(row, 0) for row in rows]
        bits = (self._extremes[:, :, places].view(np.uint32) + _ROUNDING // 2) // _ROUNDING * _ROUNDING
        groups = bits[0], bits[0] ^ bits[1], *self._extremes_at[:, :, places], *self._events[:, :, places]
        return np.concatenate(groups, axis=2).transpose()

    def histograms(self, rows: Sequence[Series]) -> NDArray[np.uint32]:
        """[row, window, bin]: 255 times the root of the bin's share, rounded up so that one element still shows."""
        found = [self._histograms.get(self.series.get(row, 0)) for row in rows]
        empty = np.zeros((self._buckets.histogram_count, HISTOGRAM_BINS))
        if all(each is None for each in found):
            return np.zeros(0, np.uint32)
        counts = np.array([empty if each is None else each for each in found])
        shares: Floats = counts / np.maximum(counts.sum(-1, keepdims=True), 1)
        return np.asarray(np.ceil(255 * np.sqrt(shares)), np.uint32)

    def _adopt(self, layout: Layout) -> None:
        known = len(self.series)
        self._layout = layout
        self._places = np.array([self.series.setdefault(key, len(self.series)) for key in layout.copies], np.intp)
        if len(self.series) > known:
            widen = functools.partial(_widened, rows=len(self.series) - known)
            self._extremes, self._extremes_at = widen(self._extremes), widen(self._extremes_at)
            self._events = widen(self._events)

    def _read(self, table: Table, figures: NDArray[np.float32], events: NDArray[np.bool_]) -> None:
        once, layout = table.once, table.layout
        own, found = table.figures[once], np.zeros((len(once), len(EVENTS)), bool)
        found[:, MASKED] = layout.of("activation")[once] & (own[:, NANS] == 0) & (own[:, INFS] > 0)
        before_clipping = np.isinf(own[:, UNCLIPPED])
        broken = (table.nonfinite[once] | before_clipping) & ~found[:, MASKED]
        found[:, OVERFLOW] = broken & table.overflow[once]
        found[:, NONFINITE] = broken & ~found[:, OVERFLOW]
        found[:, UNMEASURED] = np.isnan(own[:, NANS])
        found[:, PARTIAL] = layout.partial[once]
        own[broken, :NANS] = own[before_clipping] = np.nan  # the elements that are left would read as a dip
        figures[self._places], events[self._places] = own[:, _DRAWN], found
        if (gradients := layout.of("grad")[once]).any():
            whole, norms = self.series[WHOLE], own[gradients]
            unclipped = np.where(np.isnan(norms[:, UNCLIPPED]), norms[:, NORM], norms[:, UNCLIPPED])
            if not np.isnan(norms[:, UNCLIPPED]).all():
                figures[whole, _DRAWN.index(UNCLIPPED)] = np.hypot.reduce(unclipped)
            figures[whole, _DRAWN.index(NORM)] = np.hypot.reduce(norms[:, NORM])
            events[whole] = found[gradients].any(0)
        events[:, SKIPPED] = table.skipped
        for event in np.flatnonzero(found.any(0)).tolist():
            at = int(once[(found[:, event] * (1 + before_clipping)).argmax()])  # clipping spreads a NaN to all
            self.first.setdefault(event, (table.step, table.holder(at), table.rows[at].metric))

    def _add_histograms(self, position: int, table: Table) -> None:
        for place, at in zip(self._places.tolist(), table.once.tolist(), strict=True) if table.histograms else ():
            if at in table.histograms:
                if place not in self._histograms:
                    self._histograms[place] = np.zeros((self._buckets.histogram_count, HISTOGRAM_BINS), np.float32)
                self._histograms[place][position // self._buckets.histogram_width] += table.histograms[at]


def _widened(array: NDArray[Any], rows: int) -> NDArray[Any]:
    return np.concatenate([array, array[:, :, :1].repeat(rows, axis=2)], axis=2)
