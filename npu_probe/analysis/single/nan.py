"""Finds the first call that made a NaN or an infinity that matters.

One matters if it reaches a result of the run, a gradient or a parameter. One that is masked away does not.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npu_probe.analysis.align.stages import without_boundaries
from npu_probe.analysis.align.view import View, view_of
from npu_probe.analysis.explain.where import with_nonfinite
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.analysis.single.inspection import NOTHING_MEASURED, NanInspection, gaps_of, unmeasured_gap
from npu_probe.analysis.single.monitored_nan import find_in_metrics
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.numerics.nonfinite import MAY_BE_OLDER, UNMEASURED_INPUT, cause_of, counts, is_intended, written_unseen
from npu_probe.numerics.operators import base_name
from npu_probe.storage import format as fmt
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value

_DIVISIONS = ("div", "reciprocal", "rsqrt")  # they turn an overflow into a zero, which is finite and wrong
_Exchange = tuple[str, int]  # a collective's group and number


class Provenance(enum.IntEnum):
    """Where a non-finite value comes from. Of several that meet in a call, the lowest is followed."""

    MADE = enum.auto()
    REMOTE = enum.auto()  # another rank
    UNINITIALISED = enum.auto()
    INTENDED = enum.auto()  # a mask, or an argument


@dataclass(frozen=True, eq=False)
class Trail:
    """How a non-finite value came about. It holds no record, so a step can be let go."""

    origin: Culprit
    position: float  # of the origin within its step, from 0 to 1
    kind: Provenance
    exchange: _Exchange | None = None  # through which a remote one came
    gap: str | None = None  # if an input of the origin was not measured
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
    """The call that made the first such value, on each rank that made one."""
    if is_monitored(run):
        return find_in_metrics(run)
    result = NanInspection()
    discarded: Culprit | None = None
    for step in run.steps:
        tracers = [
            _Tracer(without_boundaries(view_of(run, step, rank))) for rank in run.ranks if step in run.steps_of(rank)
        ]
        result.checked += sum(tracer.measured for tracer in tracers)
        for gap in [] if result.gaps else [gap for tracer in tracers for gap in tracer.gaps]:
            result.add_gap(gap)
        discarded = discarded or next((tracer.first_made for tracer in tracers if tracer.first_made), None)
        if any(tracer.harmful for tracer in tracers):
            _name_culprits(result, tracers)
            if run.header().config.get("task") == "tensor" or run.header().config.get("tensors"):
                result.culprits = [with_nonfinite(each, list(run.records(step, each.rank))) for each in result.culprits]
            break
    if discarded is not None and not result.culprits:
        reached = "None reached a result that was measured." if result.gaps else "None reached a result."
        result.notes.append(f"{discarded.name} (step {discarded.step}): {discarded.detail} {reached}")
    if run.header().config.get("task") == "structure":
        result.gaps.clear()  # the next gap says it for all values
    result.gaps += gaps_of(run) or [NOTHING_MEASURED] * (not result.checked)
    return result


def intended_calls(view: View) -> set[str]:
    """The names of the calls in one step whose NaN and Inf all are masks, or were asked for."""
    odd = any(_is_nonfinite(value) for record in view.records for value in record.outputs)
    return _Tracer(without_boundaries(view)).intended if odd else set()


def _name_culprits(result: NanInspection, tracers: list[_Tracer]) -> None:
    harmful = [trail for tracer in tracers for trail in tracer.harmful]
    remote = [trail for trail in harmful if trail.kind == Provenance.REMOTE]
    arrivals = {trail.exchange: trail for trail in remote}
    sent = [
        trail
        for tracer in tracers
        for key, trail in tracer.sent.items()
        if key in arrivals and trail.kind == Provenance.MADE
    ]
    local = [trail for trail in harmful if trail.kind != Provenance.REMOTE] + sent
    ordered = sorted(local or remote, key=lambda trail: trail.position)
    first_of_rank = {trail.origin.rank: trail for trail in reversed(ordered)}
    result.culprits = [trail.origin for trail in sorted(first_of_rank.values(), key=lambda trail: trail.position)]
    first = ordered[0]
    result.path = first.names()
    if first.gap is not None:
        result.gaps.insert(0, first.gap)
    onward = next((trail for trail in sent if trail.origin is first.origin), None)
    key = next((key for tracer in tracers for key, trail in tracer.sent.items() if trail is onward), None)
    if onward is not None and key is not None:
        result.path = onward.names() + [f"rank {arrivals[key].origin.rank}: {n}" for n in arrivals[key].names()]
    if local and (reached := sorted({trail.origin.rank for trail in remote} - first_of_rank.keys())):
        result.notes.append(f"It spread to rank {', '.join(map(str, reached))}.")


class _Tracer:
    """Follows the non-finite values of one step of one rank."""

    def __init__(self, view: View) -> None:
        records = view.records
        self.harmful: list[Trail] = []
        self.sent: dict[_Exchange, Trail] = {}
        self.first_made: Culprit | None = None
        self.intended: set[str] = set()  # the names of the calls whose non-finite results all are
        self.measured = 0
        self.gaps: list[str] = []
        self._trails: dict[Content, Trail] = {}
        self._inside: dict[Record | None, Trail] = {}  # the latest that a module's children have given it
        self._position = 0.0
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
            matters = is_result or _is_kept(record, value)
            if value.status == fmt.SKIPPED and matters and value.device != "meta":
                what = f"`{value.path}` of {record.name}"
                self.gaps.append(unmeasured_gap(what, culprit_at(record, "", ""), value.content))
            trail = self._trails.get(value.content) or self._trail_of_result(record, value, strongest)
            if trail is None:
                overflowed = (
                    strongest is not None and strongest.origin.cause == "overflow" and strongest.kind == Provenance.MADE
                )
                if strongest is not None and overflowed and base_name(record.op) in _DIVISIONS:
                    self.harmful.append(strongest.through(record))
                continue
            self._trails[value.content] = trail
            if _is_nonfinite(value):
                self._inside[record.parent] = min(trail, self._inside.get(record.parent, trail), key=_weight)
                if trail.kind != Provenance.INTENDED and matters:
                    self._reach_result(record, trail)
        trails = [self._trails.get(value.content) for value in record.outputs if _is_nonfinite(value)]
        if trails and all(trail is not None and trail.kind == Provenance.INTENDED for trail in trails):
            self.intended.add(record.name)

    def _follow_numbers(self, record: Record) -> None:
        """Blame a NaN among saved numbers. An infinity may well be a setting, such as the best loss so far."""
        for path, saved in record.arguments.items():
            numbers = [each for each in (saved if isinstance(saved, list) else [saved]) if isinstance(each, float)]
            self.measured += len(numbers)
            if any(map(math.isnan, numbers)):
                self.harmful.append(
                    self._begin(record, Provenance.MADE, "input", f"The saved `{path}` of {record.name} is NaN.")
                )

    def _reach_result(self, record: Record, trail: Trail) -> None:
        if trail.kind != Provenance.UNINITIALISED or record.kind == "module":  # scratch buffers may well hold anything
            self.harmful.append(trail)

    def _trail_of_input(self, record: Record, value: Value) -> Trail | None:
        if value.status in (fmt.UNINITIALISED, fmt.UNVERIFIED):
            return self._begin(
                record, Provenance.UNINITIALISED, "uninitialised", f"It read `{value.path}`, which was never written."
            )
        trail = self._trails.get(value.content)
        if trail is not None or not _is_nonfinite(value):
            return trail
        held = counts([value.content.summary])
        outer, write = record.parent, _last_write(value)
        if value.role == "parameter" or (value.role == "buffer" and value.nan_count):
            trail = self._begin(
                record, Provenance.MADE, "weight", f"The {value.role} {value.name or value.path} holds {held}."
            )
        elif outer in self._inside and self._inside[outer].kind != Provenance.INTENDED:
            trail = self._inside[outer]
        elif not value.nan_count and (not _is_two_sided(value) or (write and self._has_only_masks(outer))):
            trail = self._begin(record, Provenance.INTENDED, "input", "")
        elif write and write.name in self.intended and _holds_nan(write.outputs):
            trail = self._begin(write, Provenance.MADE, "invalid", f"It wrote {held} into a part of a tensor.")
        elif outer is None or any(value.content is given.content for given in outer.inputs):
            trail = self._begin(record, Provenance.MADE, "input", f"Its input `{value.path}` holds {held} already.")
        else:  # the enclosing module's own code made it, from what that module was given
            given = [
                t for each in outer.inputs if (t := self._trail_of_input(outer, each)) and t.kind != Provenance.INTENDED
            ]
            made = f"Its own code made {held}" + (
                " without an operator, as a constant or a kernel that is launched directly does."
                if record.kind == "op"
                else ". Record at level mix to see which operator."
            )
            if not given and _unmeasured_inputs(outer):
                trail = self._begin(outer, Provenance.MADE, UNMEASURED_INPUT, f"{held} show inside it. {MAY_BE_OLDER}")
            else:
                trail = given[0] if given else self._begin(outer, Provenance.MADE, "invalid", made)
        self._trails[value.content] = trail
        return trail

    def _has_only_masks(self, module: Record | None) -> bool:
        """Whether its calls have given non-finite values, and these and its inputs' all are intended."""
        given = (self._trails.get(value.content) for value in (module.inputs if module else ()))
        trails = [self._inside.get(module), *filter(None, given)]
        return all(trail is not None and trail.kind == Provenance.INTENDED for trail in trails)

    def _trail_of_result(self, record: Record, value: Value, strongest: Trail | None) -> Trail | None:
        if value.nan_count is None:  # a view or an indexed write holds whatever went in
            return strongest if value.status in (fmt.VIEW, fmt.DEFERRED) else None
        if not _is_nonfinite(value):
            return None
        if strongest is not None and strongest.kind != Provenance.INTENDED:
            return strongest.through(record)
        if record.change == fmt.BETWEEN_OPERATORS:
            return self._begin(
                record, Provenance.MADE, "unseen_write", written_unseen(record.line.name, value.content.summary)
            )
        if record.collective is not None or (value.written and record.kind == "module" and record.phase == "backward"):
            detail = f"{counts([value.content.summary])} came from another rank, or arose in summing."
            if _unmeasured_inputs(record):
                detail = f"Its result holds {counts([value.content.summary])}. {MAY_BE_OLDER}"
            exchange = (record.collective.group, record.collective.sequence) if record.collective else None
            return replace(self._begin(record, Provenance.REMOTE, "collective", detail), exchange=exchange)
        inputs = [each.content.summary for each in record.inputs]
        # An infinite loss is not intended, even if the infinity that it came from was.
        passed_on = strongest is not None and (bool(value.nan_count) == _holds_nan(record.inputs)) and value.shape != ()
        if passed_on or is_intended(record.op, inputs, value.content.summary, record.arguments.values()):
            return strongest or self._begin(record, Provenance.INTENDED, "input", "")
        read = [each.content.summary for each in _read_inputs(record)]
        cause = cause_of(record.op, read, [value.content.summary], value.dtype, record.arguments.values())
        return self._begin(record, Provenance.MADE, *cause)

    def _begin(self, record: Record, kind: Provenance, cause: str, detail: str) -> Trail:
        trail = Trail(culprit_at(record, cause, detail), self._position, kind)
        if cause in (UNMEASURED_INPUT, "collective"):
            for value in _unmeasured_inputs(record)[:1]:
                maker = culprit_at(value.content.producer or record, "", "")
                trail = replace(trail, gap=unmeasured_gap(f"`{value.path}` of {record.name}", maker, value.content))
        if kind == Provenance.MADE:
            self.first_made = self.first_made or trail.origin
        return trail


def _is_result(record: Record, unused: bool) -> bool:
    """Whether it is a result: of a root call, unused outside all modules, or the last before an exception."""
    if record.parent is None:
        return unused or record.kind != "op"
    return unused and "raised" in record.parent.flags and not record.recomputed


def _is_kept(record: Record, value: Value) -> bool:
    """Whether the call wrote a parameter, or left a parameter's gradient."""
    is_gradient = record.kind == "module" and record.phase == "backward"
    return value.written and (value.role == "parameter" or is_gradient)


def _last_write(value: Value) -> Record | None:
    """For a value that is no call's result: the operator that left it by writing into a part of it."""
    maker = value.content.producer
    return maker if maker and maker.kind == "op" and any(each.written for each in maker.outputs) else None


def _weight(trail: Trail) -> tuple[int, float]:
    return trail.kind, trail.position


def _unmeasured_inputs(record: Record) -> list[Value]:
    """The inputs that the call read, and that may have held a NaN for all that the dump says."""
    return [value for value in _read_inputs(record) if value.nan_count is None]


def _read_inputs(record: Record) -> list[Value]:
    read = (value for value in record.inputs if value.content.size and not is_discrete(value.dtype))
    return [value for value in read if value.status != fmt.DESTINATION and not _is_part_of_finite(value)]


def _is_part_of_finite(value: Value) -> bool:
    base = value.content.base
    return value.nan_count is None and base is not None and base.summary.nan_count == base.summary.inf_count == 0


def _is_nonfinite(value: Value) -> bool:
    return bool(value.nan_count or value.inf_count)


def _holds_nan(values: Sequence[Value]) -> bool:
    return any(value.nan_count for value in values)


def _is_two_sided(value: Value) -> bool:
    """Whether it is data with a few infinities in it, as opposed to a mask."""
    few = (value.inf_count or 0) * 10 < value.content.size
    return few and (value.min or 0) < 0 < (value.max or 0)
