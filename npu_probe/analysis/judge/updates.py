"""Judges a step of an optimizer: the parameters and gradients that it is given, and how it moves each parameter."""

import math
from typing import NamedTuple

from npu_probe.analysis import thresholds
from npu_probe.analysis.distance import Distance
from npu_probe.analysis.judge.flips import flips_explained
from npu_probe.analysis.judge.gradients import Gradients, carried_error, is_vector
from npu_probe.analysis.judge.outcomes import EQUAL, NOISE, Evidence, Finding, Kind, Outcome, only_noise
from npu_probe.analysis.judge.settings import decisive_settings
from npu_probe.analysis.judge.state import CLEAN, UNRELATED, Flow, State
from npu_probe.analysis.judge.weights import judge_weight
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.format import GRAD_SCALE
from npu_probe.storage.records import Value

_Values = tuple[Value, Value]  # the target's and the reference's


class _Limits(NamedTuple):
    """What rounding may do to one parameter's update."""

    error: float  # the worst of its gradients so far
    unit: float  # of the parameter's own dtype
    allowed: float  # relative to the update
    roundings: float  # units of the parameter itself, for storing it


def judge_update(state: State, gradients: Gradients, pair: Pair) -> None:
    record, drift = pair.target, state.drift
    given = {a.path: (a, b) for a, b in pair.inputs if a and b}
    for weight in given.values():
        if weight[0].role == "parameter" and (suspect := judge_weight(state, record, *weight).suspect):
            state.report(suspect)
    errors = _judge_gradients(state, gradients, pair, given)
    is_set_otherwise = bool(decisive_settings(record, pair.reference, state.least_setting))
    following, weakest = state.measured.following, (0.0, "")
    is_fused = _unscales(pair)
    for value, other in pair.outputs:
        if not (value and other and value.path in given) or (apart := state.measure(record, value, other)) is None:
            continue
        name = value.path
        error = max(drift.gradients.get(name, 0.0), 0.0 if name in errors else drift.state)
        unit, gradient = max(UNITS.get(each.dtype, 0.0) for each in (value, other)), given.get(f"{name}.grad")
        if following and gradient and not is_fused and following.takes(pair, *gradient, False):
            limits = _Limits(0.0, unit, thresholds.FOLLOWED_UPDATE * unit, 1.0)
        else:
            limits = _Limits(error, unit, _allowed(value, error, unit, gradients.may_cancel(name)), 1.5)
        outcome, distance = _weigh_update(state, given[name], (value, other), apart, limits)
        evidence = Evidence.BITS if state.measured.exact else Evidence.UPDATE
        if is_set_otherwise and not apart.identical:
            outcome, evidence = Outcome(Kind.OVER, "", apart.symmetric), Evidence.SETTING
        finding = None
        if outcome.kind is Kind.OVER:
            finding = state.finding(
                record, value, other, distance, outcome, carried_error(errors.get(name, error), False)
            )
            finding.evidence, finding.parameter = evidence, name
        _conclude(state, value, other, outcome, finding)
        if outcome.allowed < math.inf:
            weakest = max(weakest, (outcome.allowed, name))
        is_taken = following is not None and following.takes(pair, value, other, True)
        drift.tensors[name] = 0.0 if is_taken else apart.symmetric
        state.flows[value.content] = Flow(min(drift.tensors[name], UNRELATED))
        drift.written.add(name)
        drift.accumulated.pop(name, None)
    if weakest[0]:
        state.note_resolution((weakest[1], record.line.id, record.line.phase), weakest[0])


def _unscales(pair: Pair) -> bool:
    """Whether either optimizer is fused, and divides the loss scale out of the gradients itself."""
    return any(value.path == GRAD_SCALE for value in (*pair.target.inputs, *pair.reference.inputs))


def _judge_gradients(state: State, gradients: Gradients, pair: Pair, given: dict[str, _Values]) -> dict[str, float]:
    """Returns the error of each, by the name of its parameter."""
    record, errors = pair.target, {}
    is_fused = _unscales(pair)
    for path, (value, other) in given.items():
        if value.role != "gradient" or (distance := state.measure(record, value, other)) is None:
            continue
        name = path.removesuffix(".grad")
        outcome = gradients.weigh_given(name, value, other, distance)
        errors[name] = carried_error(outcome.error, outcome.why is NOISE)
        state.drift.gradients[name] = max(state.drift.gradients.get(name, 0.0), errors[name])
        if is_fused or (value.content, other.content) not in state.at_edges:
            finding = None
            if outcome.kind in (Kind.OVER, Kind.UNCHECKED):
                finding = state.finding(record, value, other, distance, outcome, gradients.error_of(name))
                finding.at_input, finding.parameter = True, name
            _conclude(state, value, other, outcome, finding)
    return errors


def _conclude(state: State, value: Value, other: Value, outcome: Outcome, finding: Finding | None) -> None:
    """Reports the finding, or the operator's that is behind it or has had an effect here."""
    suspect = state.flows.get(value.content, CLEAN).suspect
    if suspect is not None and finding is not None:
        finding = suspect if finding.at_input else finding
    elif suspect is not None and suspect.certain and outcome.why is not NOISE and outcome.kind is not Kind.EQUAL:
        finding, suspect.time = suspect, state.time
    if finding is not None and not (state.measured.exact and state.judgement.findings):
        state.report(finding)
    state.accept(value, other, outcome)


def _allowed(parameter: Value, error: float, unit: float, may_cancel: bool) -> float:
    """By how much an update may be off, if its gradients were by `error`.

    An optimizer that divides by the gradient's size moves an element by a full step even if its gradient is mere
    rounding, so an error e in the gradient becomes one of about its root.
    """
    size = parameter.content.size or 1
    flipped = 2 * math.sqrt(flips_explained(error, size, 1) / size)  # in a small tensor, a few signs count for much
    if error and may_cancel and is_vector(parameter):
        flipped = thresholds.VECTOR_UPDATE
    allowed = thresholds.UPDATE_MARGIN * math.sqrt(error) + thresholds.FORWARD_MARGIN * unit
    return min(max(allowed, min(flipped, thresholds.VECTOR_UPDATE)), thresholds.HIGHEST_UPDATE)


def _weigh_update(
    state: State, before: _Values, after: _Values, apart: Distance, limits: _Limits
) -> tuple[Outcome, Distance]:
    """The outcome of `after - before` in the parameter's own dtype, and the distance that it rests on."""
    measured, (value, other), (error, unit, allowed, roundings) = state.measured, after, limits
    allowed = max(allowed, measured.rtol or 0.0)
    if apart.identical and not error:
        return EQUAL._replace(allowed=allowed), apart
    if apart.special or (measured.exact and not apart.identical):
        return Outcome(Kind.OVER, "", apart.symmetric, allowed), apart
    update = measured.distances.of_updates((before[0].content, before[1].content), (value.content, other.content))
    if update is None:
        return Outcome(Kind.UNCHECKED, "its change could not be measured"), apart
    # Storing the new value rounds it, by an amount that has nothing to do with the size of the update.
    stored = (
        roundings * unit
        if unit > UNITS["float32"]
        else max(unit / 8, 0.0 if update.exact else thresholds.SKETCHED_UPDATE)
    )
    floor, norm = stored * measured.norm(value.content, other.content), update.norm or 1.0
    floor += measured.precision.underflow(value.content.size) * ("float16" in (value.dtype, other.dtype))
    off = max(0.0, update.absolute - floor) / norm
    resize = max(0.0, abs(update.target_norm - update.reference_norm) - floor) / norm
    normal = measured.noise.get(other.content)
    is_normal = normal is not None and apart.absolute <= thresholds.NOISE_MARGIN * normal.absolute
    is_wrong = off > allowed or resize > max(thresholds.RESIZED, error) or _is_lost(before, after, update)
    if is_wrong and error < UNRELATED and not is_normal:
        return Outcome(Kind.OVER, "", update.symmetric, allowed), update
    if error >= UNRELATED or floor > update.norm:
        return only_noise(off), update
    return Outcome(Kind.WITHIN, "the error of its gradients", off, allowed + floor / norm), update


def _is_lost(before: _Values, after: _Values, update: Distance) -> bool:
    """Whether a parameter kept its bits in one run, though the other run's update would have changed many of them.

    Elements near zero are spaced finely, so a tensor with both signs shows even an update that is below its rounding.
    """
    for old, new, step in zip(before, after, (update.reference_norm, update.target_norm), strict=True):
        if old.fingerprint is not None and old.fingerprint == new.fingerprint and new.norm:
            unit = UNITS.get(new.dtype, 1.0)
            has_small_elements = (new.min or 0) < 0 < (new.max or 0)
            if step / new.norm > unit * (min(1.0, 200 / new.content.size) if has_small_elements else 1.0):
                return step / new.norm > thresholds.SKETCHED_UPDATE or update.exact
    return False
