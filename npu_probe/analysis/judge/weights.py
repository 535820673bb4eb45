"""Judges the values of parameters and buffers, as a call is given them."""

import math

from npu_probe.analysis import thresholds
from npu_probe.analysis.distance import Distance
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.edges import has_effect, is_leftovers
from npu_probe.analysis.judge.outcomes import Evidence, Kind, Outcome, only_noise
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.judge.state import CLEAN, UNRELATED, Flow, State
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.records import Record, Value


def judge_weight(state: State, record: Record, value: Value, other: Value, module: Pair | None = None) -> Flow:
    """A weight that differs is blamed if the `module` that is given it shows an effect, and held otherwise."""
    is_known = (value.content, other.content) in state.outcomes
    if is_known or (distance := state.measure(record, value, other)) is None or distance.identical:
        return state.flows.get(value.content, CLEAN)
    if module is not None and is_leftovers(state, module, value, other, distance):
        return state.accept_leftovers(value, other, distance)
    outcome = _weigh(state, record.step, value, other, distance)
    if outcome.kind is not Kind.WITHIN and other.content in state.measured.noise:
        outcome = state.weigh(record, value, other, distance, Expected("", 0.0, 0.0))
    is_narrowed = value.role == "buffer" and state.measured.precision.same_weights and value.dtype != other.dtype
    is_narrowed &= state.measured.rtol is None
    is_narrowed &= distance.absolute > 0 and outcome.kind is Kind.WITHIN and not value.written
    if outcome.kind is Kind.WITHIN and not (is_narrowed or state.measured.exact):
        return state.accept(value, other, outcome)
    finding = state.finding(record, value, other, distance, outcome, 0.0)
    finding.at_input, finding.certain, finding.parameter = True, True, value.name
    finding.evidence = Evidence.NARROWED if is_narrowed else Evidence.ERROR
    if state.measured.exact:
        return state.demand_bits(finding, outcome, value, other)
    if module is not None and has_effect(state, module, distance):
        return state.blame(finding, value, other, distance)
    return state.hold(value, other, finding, CLEAN)


def _weigh(state: State, step: int, value: Value, other: Value, distance: Distance) -> Outcome:
    """A weight was rounded once, and is off by as much more as earlier steps are known to have moved it."""
    unit, name, past, drift = state.measured.precision.unit, value.name or "", state.past, state.drift
    if is_discrete(value.dtype) and is_discrete(other.dtype) and not past.state:
        return Outcome(Kind.OVER if distance.absolute else Kind.WITHIN, "", distance.symmetric)
    is_rounded_alike = value.dtype == other.dtype and UNITS.get(value.dtype, 0) > UNITS["float32"]
    typical, rule = unit / 8 if is_rounded_alike else unit, "one rounding"
    known = drift.tensors.get(name, 0.0)
    is_followed = state.measured.following is not None and value.role == "parameter"  # and so kept at the leader's
    if known > typical and distance.symmetric <= (allowed := thresholds.WEIGHT_MARGIN * known):
        return Outcome(Kind.WITHIN, "earlier updates", distance.symmetric, allowed)
    if not (is_followed or (name in drift.written and past.step in (step - 1, step))):
        # An optimizer that divides by the gradient's size turns an error e into one of about its root.
        may_have_moved = value.role == "buffer" or past.step not in (step - 1, step) or past.state
        error = drift.gradients.get(name) or (max(past.state, past.activations) if may_have_moved else 0.0)
        if error >= UNRELATED and not distance.special:
            return only_noise(distance.symmetric)
        if error:
            typical, rule = max(typical, 2 * math.sqrt(error)), "updates that were not recorded"
    outcome = rounding.weigh(
        distance, value.content, state.tolerated(Expected(rule, typical, thresholds.WEIGHT_MARGIN))
    )
    if outcome.kind is Kind.WITHIN and name and not is_followed:
        drift.tensors[name] = outcome.error
    return outcome
