"""Finds the first call that made a NaN or an infinity that matters.

One matters if it reaches a result of the run, a gradient or a parameter. One that is masked away does not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npu_probe.analysis.align.stages import drop_boundaries
from npu_probe.analysis.op_kinds import base_name
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.inspection import NanInspection, culprit_at, gaps_of
from npu_probe.analysis.single.monitored_nan import find_in_metrics
from npu_probe.numerics.nonfinite import cause_of, counts, is_intended, written_unseen
from npu_probe.storage import format as fmt
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value

_DIVISIONS = ("div", "reciprocal", "rsqrt")  # they turn an overflow into a zero, which is finite and wrong
_Exchange = tuple[str, int]  # a collective's group and number


@dataclass(frozen=True, eq=False)
class Trail:
    """How a non-finite value came about. It holds no record, so a step can be let go."""

    origin: Culprit
    position: float  # of the origin within its step, from 0 to 1
    kind: str  # "made", "intended", "uninitialised", or "remote" for one that came from another rank
    exchange: _Exchange | None = None  # through which a remote one came
    last: str = ""
    before: Trail | None = None

    def through(self, record: Record) -> Trail:
        return replace(self, last=record.name, before=self)

    def names(self) -> list[str]:
        names, trail = [], self
        while trail.before is not None:
            names.append(trail.last)
            trail = trail.before
        return [self.origin.name, *reversed(names)]


def find_nonfinite(run: Run) -> NanInspection:
    if is_monitored(run):
        return find_in_metrics(run)
    result = NanInspection()
    discarded: Culprit | None = None
    for step in run.steps:
        tracers = [_Tracer(list(run.records(step, rank))) for rank in run.ranks if step in run.steps_of(rank)]
        result.checked += sum(tracer.measured for tracer in tracers)
        result.gaps = result.gaps or [gap for tracer in tracers for gap in tracer.gaps][:1]
        discarded = discarded or next((tracer.first_made for tracer in tracers if tracer.first_made), None)
        if any(tracer.harmful for tracer in tracers):
            _name_culprits(result, tracers)
            break
    if discarded is not None and not result.culprits:
        result.notes.append(f"{discarded.name} (step {discarded.step}): {discarded.detail} None reached a result.")
    result.gaps += gaps_of(run) or ["The dump holds no measured value."] * (not result.checked)
    return result


def _name_culprits(result: NanInspection, tracers: list[_Tracer]) -> None:
    harmful = [trail for tracer in tracers for trail in tracer.harmful]
    remote = [trail for trail in harmful if trail.kind == "remote"]
    arrivals = {trail.exchange: trail for trail in remote}
    sent = [
        trail for tracer in tracers for key, trail in tracer.sent.items() if key in arrivals and trail.kind == "made"
    ]
    local = [trail for trail in harmful if trail.kind != "remote"] + sent
    ordered = sorted(local or remote, key=lambda trail: trail.position)
    first_of_rank = {trail.origin.rank: trail for trail in reversed(ordered)}
    result.culprits = [trail.origin for trail in sorted(first_of_rank.values(), key=lambda trail: trail.position)]
    first = ordered[0]
    result.path = first.names()
    onward = next((trail for trail in sent if trail.origin is first.origin), None)
    key = next((key for tracer in tracers for key, trail in tracer.sent.items() if trail is onward), None)
    if onward is not None and key is not None:
        result.path = onward.names() + [f"rank {arrivals[key].origin.rank}: {n}" for n in arrivals[key].names()]
    if local and (reached := sorted({trail.origin.rank for trail in remote} - first_of_rank.keys())):
        result.notes.append(f"It spread to rank {', '.join(map(str, reached))}.")


class _Tracer:
    """Follows the non-finite values of one step of one rank."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.harmful: list[Trail] = []
        self.sent: dict[_Exchange, Trail] = {}
        self.first_made: Culprit | None = None
        self.measured = 0
        self.gaps: list[str] = []
        self._trails: dict[Content, Trail] = {}
        self._inside: dict[Record | None, Trail] = {}  # the latest that a module's children have given it
        self._position = 0.0
        drop_boundaries(records)
        consumed = {value.content for record in records for value in record.inputs}
        for index, record in enumerate(records):
            self._position = index / len(records)
            self._follow(record, consumed)
        self._trails, self._inside = {}, {}

    def _follow(self, record: Record, consumed: set[Content]) -> None:
        incoming = [trail for value in record.inputs if (trail := self._trail_of_input(record, value)) is not None]
        if record.kind == "module":
            incoming += [self._inside[each] for each in (record, record.forward) if each and each in self._inside]
        strongest = min(incoming, key=_weight, default=None)
        if strongest is not None and record.collective is not None:
            self.sent[record.collective.group, record.collective.sequence] = strongest.through(record)
        if record.kind == "value" and record.change is None:
            self._follow_numbers(record)
        for value in record.outputs:
            self.measured += value.nan_count is not None
            is_result = _is_result(record, value.content not in consumed)
            if value.status == fmt.SKIPPED and is_result and value.device != "meta":
                self.gaps.append(f"The result of {record.name} was not measured: {value.reason}.")
            trail = self._trails.get(value.content) or self._trail_of_result(record, value, strongest)
            if trail is None:
                overflowed = strongest is not None and strongest.origin.cause == "overflow" and strongest.kind == "made"
                if strongest is not None and overflowed and base_name(record.op) in _DIVISIONS:
                    self.harmful.append(strongest.through(record))
                continue
            self._trails[value.content] = trail
            if _is_nonfinite(value):
                self._inside[record.parent] = min(trail, self._inside.get(record.parent, trail), key=_weight)
                if trail.kind != "intended" and (is_result or (value.written and value.role == "parameter")):
                    self._reach_result(record, trail)

    def _follow_numbers(self, record: Record) -> None:
        """A saved infinity may well be a setting, such as the best loss so far."""
        for path, saved in record.arguments.items():
            numbers = [each for each in (saved if isinstance(saved, list) else [saved]) if isinstance(each, float)]
            self.measured += len(numbers)
            if any(map(math.isnan, numbers)):
                self.harmful.append(
                    self._begin(record, "made", "input", f"The saved `{path}` of {record.name} is NaN.")
                )

    def _reach_result(self, record: Record, trail: Trail) -> None:
        if trail.kind != "uninitialised" or record.kind == "module":  # scratch buffers may well hold anything
            self.harmful.append(trail)

    def _trail_of_input(self, record: Record, value: Value) -> Trail | None:
        if value.status in (fmt.UNINITIALISED, fmt.UNVERIFIED):
            return self._begin(
                record, "uninitialised", "uninitialised", f"It read `{value.path}`, which was never written."
            )
        trail = self._trails.get(value.content)
        if trail is not None or not _is_nonfinite(value):
            return trail
        held = counts([value.content.summary])
        outer = record.parent
        if value.role == "parameter" or (value.role == "buffer" and value.nan_count):
            trail = self._begin(record, "made", "weight", f"The {value.role} {value.name or value.path} holds {held}.")
        elif outer in self._inside and self._inside[outer].kind != "intended":
            trail = self._inside[outer]
        elif not value.nan_count and not _is_two_sided(value):
            trail = self._begin(record, "intended", "input", "")
        elif outer is None or any(value.content is given.content for given in outer.inputs):
            trail = self._begin(record, "made", "input", f"Its input `{value.path}` holds {held} already.")
        else:  # the enclosing module's own code made it, from what that module was given
            given = [t for each in outer.inputs if (t := self._trail_of_input(outer, each)) and t.kind != "intended"]
            made = f"Its own code made {held}. Record at level mix to see which operator."
            trail = given[0] if given else self._begin(outer, "made", "invalid", made)
        self._trails[value.content] = trail
        return trail

    def _trail_of_result(self, record: Record, value: Value, strongest: Trail | None) -> Trail | None:
        if value.nan_count is None:  # a view or an indexed write holds whatever went in
            return strongest if value.status in (fmt.VIEW, fmt.DEFERRED) else None
        if not _is_nonfinite(value):
            return None
        if strongest is not None and strongest.kind != "intended":
            return strongest.through(record)
        if record.change == fmt.BETWEEN_OPERATORS:
            return self._begin(record, "made", "unseen_write", written_unseen(record.line.name, value.content.summary))
        if record.collective is not None or (value.written and record.kind == "module" and record.phase == "backward"):
            detail = f"{counts([value.content.summary])} came from another rank, or arose in summing."
            exchange = (record.collective.group, record.collective.sequence) if record.collective else None
            return replace(self._begin(record, "remote", "collective", detail), exchange=exchange)
        inputs = [each.content.summary for each in record.inputs]
        # An infinite loss is not intended, even if the infinity that it came from was.
        passed_on = strongest is not None and (bool(value.nan_count) == _holds_nan(record.inputs)) and value.shape != ()
        if passed_on or is_intended(record.op, inputs, value.content.summary, record.arguments.values()):
            return strongest or self._begin(record, "intended", "input", "")
        return self._begin(record, "made", *cause_of(record.op, inputs, [value.content.summary], value.dtype))

    def _begin(self, record: Record, kind: str, cause: str, detail: str) -> Trail:
        trail = Trail(culprit_at(record, cause, detail), self._position, kind)
        if kind == "made":
            self.first_made = self.first_made or trail.origin
        return trail


def _is_result(record: Record, unused: bool) -> bool:
    """What a root call returns, what nothing outside modules uses, and what was last made before an exception."""
    if record.parent is None:
        return unused or record.kind != "op"
    return unused and "raised" in record.parent.flags and not record.recomputed


def _weight(trail: Trail) -> tuple[int, float]:
    return ("made", "remote", "uninitialised", "intended").index(trail.kind), trail.position


def _is_nonfinite(value: Value) -> bool:
    return bool(value.nan_count or value.inf_count)


def _holds_nan(values: Sequence[Value]) -> bool:
    return any(value.nan_count for value in values)


def _is_two_sided(value: Value) -> bool:
    """Data with a few infinities in it, as opposed to a mask."""
    few = (value.inf_count or 0) * 10 < value.content.size
    return few and (value.min or 0) < 0 < (value.max or 0)
