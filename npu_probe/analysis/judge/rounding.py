"""The model of rounding: how much error it explains in a real value, and what it never does."""

import math
from typing import NamedTuple

from npu_probe.analysis import thresholds
from npu_probe.analysis.distance import Distance, Special, is_dominated
from npu_probe.analysis.judge.outcomes import NOISE, Doubt, Kind, Outcome
from npu_probe.analysis.measure.precision import Precision
from npu_probe.analysis.thresholds import HIGHEST_CEILING, LEAST_CEILING, PEAK_WEIGHT, RESIZED
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.records import Content
from npu_probe.summary.model import SKETCH_FLOOR

_NOISE_RUN = "the noise run"


class TrueZero(NamedTuple):
    """The norm that rounding may leave of a sum which is zero in theory, such as the gradient of a key's bias."""

    target: float
    reference: float
    float32: float


class Expected(NamedTuple):
    """What rounding would leave in a value."""

    rule: str
    error: float  # the typical relative error
    margin: float
    floor: float = 0.0  # an absolute error that does not depend on the value's size
    zero: TrueZero | None = None  # if the value may be zero in theory
    by_element: bool = False  # no element may stand out


def true_zero(precision: Precision, terms: float) -> TrueZero:
    """For a sum that would have the norm `terms` if they did not cancel."""
    size, (mine, theirs) = thresholds.ZERO_MARGIN * terms, precision.units
    return TrueZero(size * mine, size * theirs, size * min(UNITS["float32"], precision.unit))


def roundings(unit: float, hops: float) -> float:
    """The error that this many operators add, where none of them was compared."""
    return unit * math.sqrt(hops / thresholds.HOPS_PER_UNIT) if hops > thresholds.HOPS_PER_UNIT else unit


def unknown_past(unit: float) -> float:
    """The typical error of a value with no recorded call behind it, which may have come through a deep network."""
    return min(256 * unit, 4 * math.sqrt(unit)) / thresholds.FORWARD_MARGIN


def share_that_jumps(error: float, size: int, peak: float = 0.0) -> float:
    """The relative error behind a step function, such as ReLU's gradient, whose argument is off by `error`.

    A share `error` of the elements crosses the step. If there is a fair chance that any one does, it is at least one
    whole element, which may be as large as `peak` times the norm.
    """
    return max(0.5 * math.sqrt(error), max(1 / math.sqrt(size), peak / 2) if error * size > 1e-4 else 0.0)


def allowance(expected: Expected, exact: bool = False) -> tuple[float, float]:
    """The error that passes, and the error beyond which a value is wrong. Between the two it is unchecked."""
    limit = expected.margin * expected.error + (0.0 if exact else 2 * SKETCH_FLOOR)
    if limit <= LEAST_CEILING:
        return limit, limit
    return min(limit, HIGHEST_CEILING, max(LEAST_CEILING, thresholds.INHERITED_CEILING * expected.error)), limit


def weigh(distance: Distance, value: Content, expected: Expected, normal: Distance | None = None) -> Outcome:
    """The outcome for two real values that differ. `normal` is how far a second healthy run is from the reference."""
    if distance.special is not None:
        is_normal = normal is not None and normal.special is distance.special
        return Outcome(Kind.WITHIN, _NOISE_RUN, math.inf, math.inf) if is_normal else Outcome(Kind.OVER, "", math.inf)
    error, rule, floor = distance.symmetric, expected.rule, expected.floor
    if expected.by_element and PEAK_WEIGHT * distance.peak_error > error:
        error = PEAK_WEIGHT * distance.peak_error
    allowed, limit = allowance(expected, distance.exact)
    smaller = min(distance.target_norm, distance.reference_norm)
    if floor and smaller:
        allowed, limit = allowed + floor / smaller, limit + floor / smaller
    if normal is not None and not normal.special and thresholds.NOISE_MARGIN * normal.symmetric > allowed:
        rule, allowed = _NOISE_RUN, thresholds.NOISE_MARGIN * max(normal.symmetric, PEAK_WEIGHT * normal.peak_error)
    elif error > LEAST_CEILING:
        underflows = distance.absolute <= (floor if smaller else floor / thresholds.UNDERFLOW_SPACINGS)
        if (underflows and error > thresholds.LEFTOVERS) or (expected.zero and _is_true_zero(distance, expected.zero)):
            return Outcome(Kind.WITHIN, NOISE, error, math.inf)
        if not underflows and _is_no_rounding(distance, value, expected.error):
            return Outcome(Kind.OVER, "", error, min(allowed, LEAST_CEILING))
    if error <= allowed:
        return Outcome(Kind.WITHIN, rule, error, allowed)
    if error > limit and expected.error < HIGHEST_CEILING:
        return Outcome(Kind.OVER, "", error, allowed)
    return Outcome(Kind.UNCHECKED, Doubt.WIDE.value, error, allowed)


def is_gross(distance: Distance) -> bool:
    """Whether it is zeros, NaN or the negative, which no share of the rows can account for."""
    is_zeros = bool(distance.target_norm) != bool(distance.reference_norm)
    return distance.special is Special.NONFINITE or (not distance.special and (is_zeros or _is_negative(distance)))


def is_unrelated(distance: Distance) -> bool:
    return distance.special in (Special.NONFINITE, Special.SHAPE) or distance.symmetric > thresholds.LEFTOVERS


def _is_negative(distance: Distance, least: float = 0.97) -> bool:
    return distance.absolute > least * (distance.target_norm + distance.reference_norm) and distance.resize < RESIZED


def _is_true_zero(distance: Distance, zero: TrueZero) -> bool:
    """Whether both are as small as a true zero would be, and unrelated.

    Exact zeros are what a broken kernel gives, so they count only beside a value that float32 would lose too.
    """
    a, b = distance.target_norm, distance.reference_norm
    if not (a and b):
        return distance.norm <= zero.float32
    is_multiple = distance.absolute < 1.05 * abs(a - b) and distance.resize < 0.9
    return a <= zero.target and b <= zero.reference and not (_is_negative(distance) or is_multiple)


def _is_no_rounding(distance: Distance, value: Content, typical: float) -> bool:
    """Whether it is all zeros, reversed or rescaled, which rounding does not do however much it is amplified."""
    if value.size < thresholds.FEW_ELEMENTS:
        return False
    a, b = distance.target_norm, distance.reference_norm
    if not (a and b):
        return True
    is_rescaled = abs(a - b) > 0.8 * distance.absolute and distance.resize > RESIZED
    is_telling = typical < 2 * LEAST_CEILING and not is_dominated(value)
    return is_telling and (is_rescaled or _is_negative(distance, thresholds.REVERSED))
