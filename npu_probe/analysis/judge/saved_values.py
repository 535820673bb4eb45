"""Judges what the user has saved, and the results of modules that are no tensors."""

import math
from collections.abc import Iterator
from typing import Any

from npu_probe.analysis import thresholds
from npu_probe.analysis.calls import is_object, plain_results
from npu_probe.analysis.distance import OTHER_SHAPE, Distance, Special, is_reshaped
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.module_call import ModuleCall
from npu_probe.analysis.judge.outcomes import AFTER_FLIP, EQUAL, Evidence, Finding, Kind, Outcome
from npu_probe.analysis.judge.settings import Setting
from npu_probe.analysis.judge.state import CLEAN, Flow, State
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.records import Record, Value


def judge_saved(state: State, pair: Pair, call: ModuleCall) -> None:
    """Judges a record of `save`, which was made inside `call`."""
    for value, other in pair.inputs:
        if value and other and (flow := _judge_tensor(state, pair.target, call, value, other)) is not None:
            state.at_edges.add((value.content, other.content))
            call.traced = max(call.traced, flow.error)
            if call.pair is None:
                call.error = max(call.error, flow.error)
    judge_plain(state, pair, call, max(call.traced + call.unit, rounding.unknown_past(call.unit)))


def _judge_tensor(state: State, record: Record, call: ModuleCall, value: Value, other: Value) -> Flow | None:
    key, traced = (value.content, other.content), state.flows.get(value.content, CLEAN)
    if key in state.at_edges and not traced.suspect:
        return None
    error = call.traced
    if value.content not in state.flows:  # no recorded call made it
        unit = max(call.unit, *(UNITS.get(each.dtype, 0.0) for each in (value, other)))
        error = max(error, rounding.unknown_past(unit) - call.unit)
    distance = OTHER_SHAPE if is_reshaped(*key) else state.measure(record, value, other)
    if distance is None or distance.identical:
        return None
    expected = call.expected(state.measured.precision, value.content, error, traced.hops)
    outcome = state.weigh(record, value, other, distance, expected._replace(rule="its unknown past"))
    if is_discrete(value.dtype) and distance.absolute and other.content not in state.measured.noise:
        outcome = Outcome(Kind.OVER, "", distance.symmetric)
    finding = state.finding(record, value, other, distance, outcome, call.error)
    finding.at_input = True
    if state.measured.exact:
        return state.demand_bits(finding, outcome, value, other)
    if traced.suspect is not None and traced.suspect.certain:
        return state.blame(traced.suspect, value, other, distance)
    if outcome.kind is Kind.WITHIN:
        return state.accept(value, other, outcome, traced.flip)
    origin = traced.suspect or traced.flip
    return state.blame(origin if origin and origin.evidence is Evidence.FLIP else finding, value, other, distance)


def judge_plain(state: State, pair: Pair, call: ModuleCall, typical: float) -> None:
    """Judges numbers, strings and flags. Only a real number may differ, as one with this typical error would."""
    allowed = min(thresholds.BACKWARD_MARGIN * (typical + state.host_error), thresholds.LEAST_CEILING)
    worst, exact = EQUAL, state.measured.exact
    for detail, distance, is_real in _plain_differences(pair.target, pair.reference):
        if is_real and distance.symmetric <= allowed and not exact:
            worst = worst if worst.kind is Kind.OVER else Outcome(Kind.WITHIN, "", distance.symmetric, allowed)
        elif call.rerouted and call.pair is not None and not call.is_root:
            worst = Outcome(Kind.WITHIN, AFTER_FLIP, distance.symmetric, math.inf)
        else:
            worst = Outcome(Kind.OVER, "", distance.symmetric, allowed)
            if not (exact and state.judgement.findings):
                found = Finding(pair.target, None, None, distance, call.error, evidence=Evidence.PLAIN, detail=detail)
                found.time = state.time
                state.report(found)
    state.judgement.plain[pair.target] = worst


def _plain_differences(record: Record, partner: Record) -> Iterator[tuple[str, Distance, bool]]:
    """For each that differs: a sentence, the distance, and whether it is a real number. Others are equal or not."""
    theirs = plain_results(partner)
    for path, result in plain_results(record).items():
        if path in theirs:
            for name, a, b in _members(path, result, theirs[path]):
                is_real = float in (type(a), type(b)) and {type(a), type(b)} <= {float, int}
                distance = _distance(a, b) if is_real else Distance(1.0, 1.0, 1.0, exact=True)
                yield f"It gave {Setting(f'`{name}`', a, b)}.", distance, is_real


def _members(path: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    """Only those that differ."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _members(f"{path}.{index}", *pair)
    elif a != b and not (a != a and b != b) and not any(is_object(x) or _is_placement(x) for x in (a, b)):
        yield path, a, b


def _distance(a: float, b: float) -> Distance:
    if not math.isfinite(a - b):
        return Distance(math.inf, exact=True, special=Special.NONFINITE)
    return Distance(abs(a - b), abs(a), abs(b), exact=True)


def _is_placement(result: Any) -> bool:
    return isinstance(result, str) and (result.startswith("torch.") or result.split(":")[0] in ("cpu", "cuda", "npu"))
