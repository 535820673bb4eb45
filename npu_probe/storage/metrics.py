"""Reads a monitor's metrics as columns of numbers. A long run has millions, so no `Record` is built."""

import itertools
import math
import operator
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from npu_probe.config import QUANTITIES
from npu_probe.errors import DumpError
from npu_probe.storage.format import HISTOGRAM_BINS, SKIPPED_STEP, Line, Shard, StepEnd, StepStart, decode_argument
from npu_probe.storage.lines import LineDecoder
from npu_probe.storage.process import ProcessDump
from npu_probe.storage.reader import Run
from npu_probe.summary.definition import BUCKETS

Floats = NDArray[np.float64]

OF_PASSES = QUANTITIES[:4]  # made by forward and backward, not by the optimizer
FIGURES = ("norm", "min", "max", "mean", "nan_count", "inf_count", "norm_before_clipping")
NORM, MIN, MAX, MEAN, NANS, INFS, UNCLIPPED = range(len(FIGURES))
_NO_SKETCH = np.full(BUCKETS, np.nan, "<f4").tobytes()


def is_monitored(run: Run) -> bool:
    return run.header().config.get("monitor") is not None


def recorded_quantities(run: Run) -> set[str]:
    return set(run.header().config["monitor"].get("quantities", QUANTITIES))


class Metric(NamedTuple):
    """What is measured."""

    subject: str  # a parameter or a module
    quantity: str
    repeat: int = 0  # which call of the module

    @property
    def name(self) -> str:
        return f"{self.subject}:{self.quantity}" + (f"#{self.repeat}" if self.repeat else "")

    @property
    def module(self) -> str:
        return self.subject if self.quantity in QUANTITIES[:2] else self.subject.rpartition(".")[0]

    @property
    def phase(self) -> str:
        return "forward" if self.quantity == "activation" else "backward" if self.quantity in OF_PASSES else "optimizer"

    @property
    def stage(self) -> int:
        return QUANTITIES.index(self.quantity) if self.quantity in QUANTITIES else len(QUANTITIES)

    def matches(self, pattern: str | None) -> bool:
        texts = self.name, self.subject, self.module, self.quantity
        return pattern is None or any(text == pattern or fnmatchcase(text, pattern) for text in texts)


class Part(NamedTuple):
    """What one rank holds of a metric's tensor."""

    metric: Metric
    shape: tuple[int, ...]
    dtype: str
    shard: Shard | None


class Sheet(NamedTuple):
    """One step of one rank, with a row for each part. A figure that is absent is NaN."""

    parts: list[Part]  # the very list of the step before, if nothing has changed
    figures: Floats
    histograms: dict[int, list[int]]
    skipped: bool
    loss_scale: float | None
    computed_in: str | None
    sketches: Floats  # these two are empty unless they were asked for
    fingerprints: list[str | None]


class _Statistics(msgspec.Struct, gc=False):
    norm: float | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan_count: int | None = None
    inf_count: int | None = None


class _Sketched(_Statistics, gc=False):
    fingerprint: str | None = None
    sketch: bytes | None = None


S = TypeVar("S")


class _Value(Line, Generic[S], tag="value"):
    id: int
    shape: tuple[int, ...]
    dtype: str
    summary: S | None = None
    shard: Shard | None = None


class _Port(msgspec.Struct, array_like=True, gc=False):
    path: str
    id: int


class _Returned(msgspec.Struct, gc=False):
    loss_scale: Any = None
    computed_in: str | None = None
    norm_before_clipping: Any = None
    histogram: list[int] | None = None


class _Call(Line, tag="call"):
    kind: str
    name: str = ""
    outputs: tuple[_Port, ...] = ()
    flags: tuple[str, ...] = ()
    returned: _Returned | None = None


_QUICK = LineDecoder[Line](_Value[_Statistics] | _Call | StepStart | StepEnd)
_SKETCHED = LineDecoder[Line](_Value[_Sketched] | _Call | StepStart | StepEnd)
_UNMEASURED = _Sketched()
_NO_VALUE = _Value[_Sketched](-1, (), "")
_statistics = operator.attrgetter(*FIGURES[:UNCLIPPED])
_form = operator.attrgetter("shape", "dtype", "shard")


class Sheets:
    """Reads the steps of one rank."""

    def __init__(self, run: Run, rank: int, sketched: bool) -> None:
        process = run.process(rank)
        if not isinstance(process, ProcessDump):
            raise DumpError(f"{run.path} was not written by the monitor.")
        self._process, self._sketched = process, sketched
        self._layout: object = None
        self._parts: list[Part] = []

    def read(self, step: int) -> Sheet | None:
        if step not in self._process.starts:
            return None
        lines = self._process.step_lines(step, _SKETCHED if self._sketched else _QUICK)
        calls = [line for line in lines if type(line) is _Call and line.kind == "metric" and line.outputs]
        by_id = {line.id: line for line in reversed(lines) if type(line) is _Value}
        values = [by_id.get(call.outputs[0].id, _NO_VALUE) for call in calls]
        layout = [call.name for call in calls], list(map(_form, values))
        if layout != self._layout:
            self._layout, self._parts = layout, _parts(*layout)
        summaries = [value.summary or _UNMEASURED for value in values]
        figures = np.full((len(calls), len(FIGURES)), np.nan)
        numbers = itertools.chain.from_iterable(map(_statistics, summaries))
        figures[:, :UNCLIPPED] = np.fromiter(numbers, float, len(calls) * UNCLIPPED).reshape(-1, UNCLIPPED)
        histograms, loss_scale = {}, None
        for row, returned in [(row, call.returned) for row, call in enumerate(calls) if call.returned]:
            if returned.norm_before_clipping is not None:
                norm = decode_argument(returned.norm_before_clipping)
                figures[row, UNCLIPPED] = math.inf if math.isnan(norm) else norm  # NaN would read as absent
            if returned.histogram is not None and len(returned.histogram) == HISTOGRAM_BINS:
                histograms[row] = returned.histogram
            loss_scale = loss_scale if returned.loss_scale is None else returned.loss_scale
        skipped = any(SKIPPED_STEP in call.flags for call in calls if call.flags)
        detailed = summaries if self._sketched else []
        packed = b"".join([summary.sketch or _NO_SKETCH for summary in detailed])
        sketches = np.frombuffer(packed, "<f4").reshape(-1, BUCKETS).astype(float)
        fingerprints = [summary.fingerprint for summary in detailed]
        computed_in = calls[0].returned.computed_in if calls and calls[0].returned else None
        about = skipped, decode_argument(loss_scale), computed_in
        return Sheet(self._parts, figures, histograms, *about, sketches, fingerprints)


def _parts(names: list[str], forms: list[tuple[Any, ...]]) -> list[Part]:
    seen: Counter[str] = Counter()
    parts = []
    for name, form in zip(names, forms, strict=True):
        subject, _, quantity = name.rpartition(":")
        quantity = quantity.partition("#")[0]
        parts.append(Part(Metric(subject, quantity, seen[f"{subject}:{quantity}"]), *form))
        seen[f"{subject}:{quantity}"] += 1
    return parts
