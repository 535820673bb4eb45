"""Judges what only one run has: a module's result, a write to a buffer, a gradient, or a part of the backward pass."""

import functools
import math
from typing import NamedTuple

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.align.view import View
from npu_probe.analysis.distance import Distance
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.outcomes import Doubt, Evidence, Finding, Judgement, Kind, Outcome
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.operators import base_name
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value

_ABSENT = Distance(math.inf, exact=True)
_UNUSED = Outcome(Kind.WITHIN, "only one run has it, and nothing depends on it", 0.0, math.inf)
_NAMES = ("target", "reference")


def judge_absence(measured: Measured, judgement: Judgement) -> None:
    """Adds outcomes and findings for the one-sided values of paired module calls."""
    if all(view.header.format == fmt.FORMAT_NAME for view in measured.views):
        _Absence(measured, judgement).run()


class _Lone(NamedTuple):
    """A value of a paired call that only one run has."""

    pair: Pair
    value: Value
    side: int  # which run has it: 0 for the target
    is_input: bool = False


class _Absence:
    """The one-sided values of one step."""

    def __init__(self, measured: Measured, judgement: Judgement) -> None:
        self._measured, self._judgement = measured, judgement
        self._modules = [p for p in measured.pairing.pairs.values() if p.target.line.kind == "module"]

    def run(self) -> None:
        lone = [
            _Lone(pair, value, int(a is None))
            for pair in self._modules
            for a, b in pair.outputs
            if (a is None or b is None) and (value := a or b) is not None
        ]
        for each in lone:
            if each.pair.target.phase == "forward":
                (self._write if each.value.written else self._result)(each)
        for side in (0, 1):
            self._gradients(side, [each for each in lone if each.side == side and each.pair.target.phase != "forward"])

    def _decide(self, lone: _Lone, outcome: Outcome) -> None:
        content = lone.value.content
        self._judgement.outcomes[(None, content) if lone.side else (content, None)] = outcome

    def _report(self, lone: _Lone, detail: str, doubt: Doubt | None = None) -> Finding:
        value, other = (None, lone.value) if lone.side else (lone.value, None)
        finding = Finding(lone.pair.target, value, other, _ABSENT, evidence=Evidence.ABSENT, detail=detail, doubt=doubt)
        finding.time = self._times[0][lone.pair.target]
        (self._judgement.doubts if doubt else self._judgement.findings).append(finding)
        self._decide(lone, Outcome(Kind.UNCHECKED, doubt.value) if doubt else Outcome(Kind.OVER, "", math.inf))
        return finding

    @functools.cached_property
    def _times(self) -> list[dict[Record, int]]:
        return [{record: time for time, record in enumerate(view.records)} for view in self._measured.views]

    # Forward

    def _result(self, lone: _Lone) -> None:
        """Eager attention returns its weights and a fused kernel does not, which matters only if they are used."""
        pair, value = lone.pair, lone.value
        records = pair.target, pair.reference
        if any(calls.is_stage(r) or calls.is_described(r) or "raised" in r.flags for r in records):
            return
        if any(map(calls.in_graph, records)):  # which shows only its taps, and nothing of a call with a graph break
            is_whole = calls.is_root(pair.target) and any(map(all, pair.outputs))
            if is_whole and not calls.in_graph(records[lone.side]) and value.content not in self._compared:
                self._report(lone, f"Only the {_NAMES[lone.side]} was seen to give `{value.path}`", Doubt.UNSEEN)
            return
        is_used = self._last_reads[lone.side].get(value.content, -1) > self._times[lone.side][records[lone.side]]
        if calls.is_root(pair.target) or (is_used and pair.certain and not self._is_harmless(pair)):
            self._report(lone, f"Only the {_NAMES[lone.side]} gives the result `{value.path}`.")
        else:
            self._decide(lone, _UNUSED)

    def _is_harmless(self, pair: Pair) -> bool:
        """Whether the module around it does without, as where a fused norm also returns the sum that it took."""
        outer = self._measured.pairing.pairs.get(pair.target.parent) if pair.target.parent else None
        if outer is None or not outer.outputs:
            return False
        return all(self._judgement.outcome(*port).passed for port in outer.outputs if all(port))

    @functools.cached_property
    def _last_reads(self) -> list[dict[Content, int]]:
        return [
            {
                value.content: time
                for time, record in enumerate(view.records)
                if record.line.phase == "forward" and not calls.is_transparent(record)
                for value in record.inputs
            }
            for view in self._measured.views
        ]

    def _write(self, lone: _Lone) -> None:
        """A kernel can write without a trace, so a write that one run does not show is a gap and no finding."""
        pair, value = lone.pair, lone.value
        lasts = value.role != "activation" or (calls.is_root(pair.target) and not calls.is_stage(pair.target))
        if not lasts or value.content in self._compared or self._agrees_with_a_write(lone):
            self._decide(lone, _UNUSED)
        elif not (calls.is_stage(pair.target) or calls.is_described(pair.target)):
            self._report(lone, f"Only the {_NAMES[lone.side]} was seen to write `{value.path}`", Doubt.UNSEEN)

    @functools.cached_property
    def _compared(self) -> set[Content | None]:
        outcomes = self._judgement.outcomes.items()
        return {each for pair, outcome in outcomes if outcome.kind is not Kind.UNCHECKED and all(pair) for each in pair}

    @functools.cached_property
    def _passed(self) -> set[Content | None]:
        return {
            each for pair, outcome in self._judgement.outcomes.items() if outcome.passed and all(pair) for each in pair
        }

    def _agrees_with_a_write(self, lone: _Lone) -> bool:
        """A compiled graph names each tensor that it changed. An eager run shows that only as an operator's write."""
        if not calls.in_graph((lone.pair.target, lone.pair.reference)[lone.side]):
            return False
        mine, shape = lone.value.content, lone.value.shape
        written = (v.content for r in self._measured.views[1 - lone.side].records for v in r.outputs if v.written)
        found = (self._measured.distances.between(mine, other) for other in written if other.line.shape == shape)
        allowed = thresholds.FORWARD_MARGIN * rounding.unknown_past(self._measured.precision.unit) / 4
        return any(distance and distance.symmetric <= allowed for distance in found)

    # Backward

    def _gradients(self, side: int, lone: list[_Lone]) -> None:
        """`side` is the run that has these gradients."""
        for each in lone:
            self._decide(each, _UNUSED)
        # A gradient that agrees at a child's edge has arrived, though not by way of this result.
        given = [each for each in self._given_alone(side) if each.value.content not in self._passed]
        if not (lone or given):
            return
        mine, theirs = self._with_gradient[side], self._with_gradient[1 - side]
        missing = {name for name, norm in mine.items() if norm and name not in theirs}
        owners = {each: name for each in lone if (name := self._owner(each)) is not None}
        passed_on = [
            each for each in lone if each not in owners and each.value.norm and not calls.is_update(each.pair.target)
        ]
        count = f" {len(missing):,} of {len(mine):,} parameters get none." if len(missing) > 1 else ""
        has_effect = missing or any(calls.is_root(each.pair.target) for each in passed_on)
        has_effect = has_effect or any(finding.record.phase == "backward" for finding in self._judgement.findings)
        # A compiled graph does not show every gradient that crosses a module's edge.
        cut = [each for each in passed_on + given if not (calls.in_graph(_lacking(each)) or _is_handed_on(each))]
        is_cut = has_effect and self._report_cut(side, cut, bool(missing), count)
        reported = missing.copy() if is_cut else set()
        for each, name in owners.items():
            if name in reported:
                self._decide(each, Outcome(Kind.OVER, "", math.inf))
            elif name in missing:
                reported.add(name)
                detail = f"The parameter {name} gets no gradient in the {_NAMES[1 - side]}.{count}"
                self._report(each, detail, self._doubt(name, 1 - side)).parameter = name
            elif calls.is_update(each.pair.target) and name not in self._updated[1 - side] and _has_moved(each):
                reported.add(name)
                detail = (
                    f"The parameter {name} has a gradient, and the {_NAMES[1 - side]}'s optimizer does not update it."
                )
                finding = self._report(each, detail, self._doubt(name, 1 - side))
                finding.parameter, finding.evidence = name, Evidence.UPDATE

    def _doubt(self, name: str, lacking: int) -> Doubt | None:
        """A parameter that the other run does not even use may be an idle expert's, or have another name there."""
        if name in self._parameters[lacking]:
            return None
        return Doubt.REROUTED if self._judgement.is_rerouted else Doubt.UNSEEN

    def _given_alone(self, side: int) -> list[_Lone]:
        """The gradients that only this run's calls are given, for results that both runs have."""
        found = []
        for pair in self._modules:
            for port in pair.inputs if pair.target.line.phase == "backward" else ():
                forward = (pair.target, pair.reference)[1 - side].forward
                results = {result.path for result in forward.outputs} if forward and not all(port) else ()
                if (value := port[side]) and value.norm and value.path in results:
                    found.append(_Lone(pair, value, side, is_input=True))
        return found

    def _owner(self, lone: _Lone) -> str | None:
        record = (lone.pair.target, lone.pair.reference)[lone.side]
        return (
            lone.value.path
            if calls.is_update(record)
            else _parameter_of(self._measured.views[lone.side], record, lone.value)
        )

    @functools.cached_property
    def _with_gradient(self) -> list[dict[str, float]]:
        """For each run, the norm of each parameter's gradient. A gradient of zeros is as good as none."""
        found: list[dict[str, float]] = [{}, {}]
        for norms, view in zip(found, self._measured.views, strict=True):
            for record in view.records:
                if record.line.kind == "module" and record.line.phase != "forward":
                    for value in record.outputs:
                        name = value.path if calls.is_update(record) else _parameter_of(view, record, value)
                        if name is not None and not (calls.is_update(record) and name in norms):
                            norms[name] = max(norms.get(name, 0.0), 1.0 if value.norm is None else value.norm)
        for pair in self._modules:  # a parameter that has another name in the reference
            for a, b in pair.outputs if pair.target.line.phase == "backward" else ():
                mine = a and b and _parameter_of(self._measured.target, pair.target, a)
                theirs = a and b and _parameter_of(self._measured.reference, pair.reference, b)
                if mine and theirs and mine != theirs:
                    found[0].setdefault(theirs, 0.0)
                    found[1].setdefault(mine, 0.0)
        return found

    @functools.cached_property
    def _updated(self) -> list[set[str]]:
        """For each run, the parameters that any optimizer is given."""
        return [
            {v.path for r in view.records if calls.is_update(r) for v in r.outputs} for view in self._measured.views
        ]

    @functools.cached_property
    def _parameters(self) -> list[set[str | None]]:
        """For each run, the parameters that its calls use."""
        return [
            {
                view.name_of(v)
                for r in view.records
                if r.line.phase == "forward"
                for v in r.inputs
                if v.role == "parameter"
            }
            for view in self._measured.views
        ]

    def _report_cut(self, side: int, lone: list[_Lone], lacks_parameters: bool, count: str) -> bool:
        """Reports where the other run's backward pass stops, if it does so at a call and not at frozen parameters."""
        if not lone:
            return False
        first = min(lone, key=self._moment)
        subject = self._detach(1 - side)
        record = first.pair.target
        if subject is not None:
            what = "It detaches a value, which ends the backward pass there"
        elif first.is_input:
            subject, what = record.parent, f"It passes no gradient to the result of {record.module or 'the model'}"
        elif any(each.is_input for each in lone) or not lacks_parameters or self._goes_on(first):
            what = f"It gives no gradient for `{first.value.path}`"
        else:
            return False
        finding = self._report(first, f"{what} in the {_NAMES[1 - side]}.{count}")
        finding.subject, finding.time, finding.at_input = subject, self._time_of(first), True
        return True

    def _goes_on(self, lone: _Lone) -> bool:
        """Whether both runs give a gradient for the input of the call around it, so that no layer is just frozen."""
        outer = self._measured.pairing.pairs.get(lone.pair.target.parent) if lone.pair.target.parent else None
        return outer is not None and any(
            a and b and not calls.gradient_owner(outer.target, a) for a, b in outer.outputs
        )

    def _moment(self, lone: _Lone) -> tuple[int, bool]:
        """When it arose in the run that has it. The other run's records may be empty, and in any order."""
        record = (lone.pair.target, lone.pair.reference)[lone.side]
        return (self._starts if lone.is_input else self._times)[lone.side][record], not lone.is_input

    def _time_of(self, lone: _Lone) -> int:
        """The place in the target's run before all calls that end after it in the run that has it."""
        moment, times = self._moment(lone)[0], self._times[lone.side]
        pairs = self._measured.pairing.pairs.values()
        return min(self._times[0][p.target] for p in pairs if times[(p.target, p.reference)[lone.side]] >= moment)

    @functools.cached_property
    def _starts(self) -> list[dict[Record, int]]:
        starts: list[dict[Record, int]] = [{}, {}]
        for found, times in zip(starts, self._times, strict=True):
            for record, time in times.items():
                outer: Record | None = record
                while outer is not None and outer not in found:
                    found[outer], outer = time, outer.parent
        return starts

    def _detach(self, side: int) -> Record | None:
        """The last `detach` that only this run's forward pass has, on a value that a recorded call goes on with."""
        pairs = self._measured.pairing.pairs.values()
        paired = {(pair.target, pair.reference)[side] for pair in pairs if pair.target.line.kind == "op"}
        records = self._measured.views[side].records
        forward = [record for record in records if record.phase == "forward"]
        detaches = [r for r in forward if r.kind == "op" and base_name(r.op) == "detach"]
        used = {v.content for r in forward if base_name(r.op) != "detach" for v in r.inputs}
        used.update(v.content for r in forward if r.kind == "module" for v in r.outputs)
        lone = (r for r in reversed(detaches) if r.call is not None and r not in paired and not r.recomputed)
        return next((r for r in lone if r.outputs and r.outputs[0].content in used), None)


def _lacking(lone: _Lone) -> Record:
    return (lone.pair.reference, lone.pair.target)[lone.side]


def _is_handed_on(lone: _Lone) -> bool:
    """Whether the call that lacks this gradient returns that input as it is, so that autograd passes it by."""
    forward = _lacking(lone).forward
    both = {v.content for v in forward.inputs} & {v.content for v in forward.outputs} if forward else set()
    return forward is not None and any(
        v.path == lone.value.path and v.content in both for v in (*forward.inputs, *forward.outputs)
    )


def _has_moved(lone: _Lone) -> bool:
    before = (v for v in (lone.pair.target, lone.pair.reference)[lone.side].inputs if v.path == lone.value.path)
    return all(value.fingerprint != lone.value.fingerprint for value in before)


def _parameter_of(view: View, record: Record, value: Value) -> str | None:
    name = calls.gradient_owner(record, value)
    return name if name is None or value.written else view.rename(name)
