"""What the page says of each call and value. Each label is the judge's outcome, or for one dump the NaN tracer's."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu_probe.analysis.distance import scale
from npu_probe.analysis.explain.coverage import NO_DATA
from npu_probe.analysis.judge.outcomes import Kind, Outcome
from npu_probe.analysis.judge.state import HELD
from npu_probe.analysis.pair.records import Pair
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.analysis.tables.rows import target_calls
from npu_probe.storage.records import Record, Value

# In rising order of concern. The page's filter keeps those from "unchecked" on.
STATES = {
    "idle": "nothing to compare",
    "unmeasured": "not measured",
    "unjudged": "not judged",
    "covered": "covered by others",
    "equal": "same bits",
    "intended": "a mask, or on purpose",
    "finite": "finite",
    "within": "within the band",
    "unchecked": "not checked",
    "over": "above the band, not blamed",
    "inf": "Inf",
    "nan": "NaN",
    "finding": "repeat or consequence",  # the page makes culprits of those that the verdict names
    "culprit": "culprit",
}
_INHERITS = "an earlier step has a culprit, and this one inherits its errors"
_SET_ASIDE = "alignment left it out of the pairing"


class Label(NamedTuple):
    """A state, with the rule that allows the error or the reason that nothing was checked."""

    state: str
    why: str = ""
    allowed: float | None = None


class Call(NamedTuple):
    """One of the target's calls, as the page shows it."""

    record: Record
    pair: Pair | None
    label: Label
    height: float | None  # in the plot: the error, or with no reference the norm
    finding: Culprit | None = None
    part: int = 0  # from 1, if alignment has split a fused call into several of one name

    @property
    def name(self) -> str:
        """No other call of the step has it."""
        return self.record.name + f" (part {self.part})" * bool(self.part)


def compared_calls(compared: ComparedStep, is_judged: bool) -> list[Call]:
    """`is_judged` says whether the verdict rests on this step. Calls that were merged by token are listed once."""
    target, found = compared.measured.target, {each.name: each for each in reversed(compared.result.culprits)}
    set_aside, calls = set(target.set_aside), []
    listed = [each for each in target_calls(compared) if not (target.token_count and each[0] in set_aside)]
    totals, seen = Counter(record.name for record, _, _ in listed), Counter[str]()
    failed = {record for record, pair, _ in listed if totals[record.name] > 1 and _has_failed(compared, pair)}
    with_failure = {record.name for record in failed}
    for record, pair, outcome in listed:
        seen[record.name] += totals[record.name] > 1
        may_be_found = is_judged and (record in failed or record.name not in with_failure)
        label, finding = _label(outcome), found.pop(record.name, None) if may_be_found else None
        if not is_judged:
            label = Label("unjudged", _INHERITS)
        elif finding is not None:
            label = Label("finding", "", label.allowed if outcome.kind is Kind.OVER else None)
        elif outcome.kind is Kind.UNCHECKED and record not in compared.uncovered:
            label = (
                Label("idle")
                if outcome is NO_DATA
                else Label("covered", _SET_ASIDE * (record in set_aside) or label.why)
            )
        height = finding.error if finding else _error(compared, pair, outcome)
        calls.append(Call(record, pair, label, height, finding, seen[record.name]))
    return calls


def _has_failed(compared: ComparedStep, pair: Pair | None) -> bool:
    ports = (*pair.inputs, *pair.outputs) if pair else ()
    return any(compared.judgement.outcome(*port).kind is Kind.OVER for port in ports)


def value_label(compared: ComparedStep, value: Value, other: Value | None, is_judged: bool) -> Label:
    """The judge leaves out values that no verdict depends on, such as a view that nothing reads."""
    outcome = compared.judgement.outcomes.get((value.content, other.content if other else None))
    if outcome is None or not is_judged:
        return Label("unjudged", "" if other else "only the target has it")
    if outcome is HELD and not compared.judgement.doubts and value.content.producer not in compared.uncovered:
        return Label("covered", "it differs, and was judged by what it led to")
    return _label(outcome)


def _label(outcome: Outcome) -> Label:
    has_band = outcome.kind in (Kind.WITHIN, Kind.OVER) and 0 < outcome.allowed < math.inf
    return Label(outcome.kind.value, outcome.why, outcome.allowed if has_band else None)


def _error(compared: ComparedStep, pair: Pair | None, outcome: Outcome) -> float | None:
    """The judge's figure. Where it has none, as behind a suspect, the largest that was measured among the results."""
    if pair is None or outcome is NO_DATA:
        return None
    if outcome.kind is not Kind.UNCHECKED and outcome.error < math.inf:
        return outcome.error
    found = (compared.measured.distances.between(a.content, b.content) for a, b in pair.outputs if a and b)
    return max((each.error for each in found if each and each.absolute), default=outcome.error or None)


def lone_calls(records: Sequence[Record], intended: Collection[str], origins: Sequence[Culprit]) -> list[Call]:
    """For one dump. `intended` names the calls whose NaN or Inf all are masks, or were asked for."""
    found, calls = {each.name: each for each in origins}, []
    for record in records:
        norm = max((scale(v.content.summary) for v in record.outputs if v.norm is not None), default=None)
        state = "unmeasured" if norm is None else "finite"
        if any(value.nan_count or value.inf_count for value in record.outputs):
            kind = "nan" if any(value.nan_count for value in record.outputs) else "inf"
            state, norm = ("intended", norm) if record.name in intended else (kind, math.inf)
        calls.append(Call(record, None, Label(state), norm, found.get(record.name)))
    return calls


def stretches(records: Sequence[Record]) -> list[tuple[int, str]]:
    """The first call and the name of each stretch of the plot.

    A dump gives the phase "forward" to all code outside the backward pass and the optimizer, such as clipping.
    """
    names = [record.phase for record in records]
    start = None  # of the operators outside every module that have run since a backward pass or an update
    for at, record in enumerate([*records, None]):
        if record is not None and record.phase == "forward" and record.call is None:
            start = at if start is None and at and names[at - 1] in ("backward", "optimizer") else start
            continue
        if start is not None and (record is None or record.phase == "optimizer"):
            last = "after backward" if names[start - 1] == "backward" else "after the update"
            names[start:at] = [last if record is None else "before the update"] * (at - start)
        start = None
    names = ["backward" if record.recomputed else name for record, name in zip(records, names, strict=True)]
    return [(at, name) for at, name in enumerate(names) if not at or name != names[at - 1]]
