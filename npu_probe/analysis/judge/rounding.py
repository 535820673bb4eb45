"""The model of rounding: how much a run may round, and how much error that explains in a value.

Every threshold of `compare` stands in the table below. "Healthy" figures are the largest seen on the runs of
tests/cases/zoo.py, in float16, bfloat16, autocast and float32 against float32.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npu_probe.analysis.align.view import View
from npu_probe.analysis.arrays import known_elements
from npu_probe.analysis.distance import Distance, Special, is_dominated, largest
from npu_probe.analysis.judge.outcomes import NOISE, Doubt, Kind, Outcome
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.numerics.operators import only_moves
from npu_probe.storage.format import Header
from npu_probe.storage.records import Content, Record
from npu_probe.summary.model import SKETCH_FLOOR

# How many times the typical error, which is that of the inputs plus one unit, a value may hold.
FORWARD_MARGIN = 5.0  # healthy: 2.2, and 3.9 for RoPE with rounded frequencies
BACKWARD_MARGIN = 6.0  # healthy: 2.5
OPERATOR_MARGIN = 5.0  # over what the operator's own rule expects
WEIGHT_MARGIN = 2.0  # weights and data were rounded once, which is 0.4 units as a rule and 1 at most
NOISE_MARGIN = 4.0  # over a second healthy run, which is a single sample
# No value passes with more error than this, however much the rules would excuse.
LEAST_CEILING = 0.25  # a tensor whose last eighth is zeros is 0.37 off
INHERITED_CEILING = 2.0  # times the typical error, if that is more; healthy: 1.8
HIGHEST_CEILING = 0.9  # half of the right values is 1.0 off, and unrelated ones 1.4
# What rounding never does to more than a few elements.
REVERSED = 1.7  # the negative of the right values is 2.0 off
RESIZED = 0.35  # share by which a norm falls short; healthy: 0.2
ZERO_MARGIN = 12.0  # units of its terms that are left of a sum which is zero in theory
FEW_ELEMENTS = 16
PEAK_WEIGHT = 0.25  # one element that is off by the largest element's size counts as this much L2 error
UNDERFLOW_SPACINGS = 5.0  # of float16's subnormal numbers, for each element; products of them lose more than one
HOPS_PER_UNIT = 32  # operators that were not compared add up like a random walk, to one unit for this many
HOPS_OF_MODULE, HOPS_OF_MATRIX, HOPS_OF_MODEL = 32, 16, 2048  # for what is inside a call that has no records
SCORE_SIZE = 8.0  # attention amplifies by rms(q) * rms(k) over this; healthy: 138 times where that gives 700
RECTIFIED_SHARE = 3.0  # an activation function amplifies by rms(input) / rms(result) over this; healthy: 9 times
VECTOR_GAIN = 4.0  # CPU kernels sum a norm's gradient in the tensor's own dtype; healthy: 15 times the typical error
CREST = 4.0  # largest element over rms; an input with outliers beyond this weighs more in a vector's gradient
CERTAIN_MARGIN = 4.0  # over an operator's limit, to be a finding with no edge to confirm it; healthy: 2.1
LOGIT_SIZE = 2.0  # a loss amplifies by the rms of its input over this
UNSEEN_LOSS_GAIN = 4.0  # at least, where the loss is computed outside every recorded call
FLIPS_PER_ERROR = 4.0  # share of top-1 choices that may flip, for each unit of relative error; normal scores: 2.5
WIDEST_CHOICE = 8  # the j-th of the top k flips j times as often as the first
MOST_FLIPS = 0.5  # share; wrong choices differ in nearly all places
FLIP_MATTERS = 0.25  # a flip is reported if it moves the model's result by this much
NO_EFFECT = 1e-3  # a difference has had no effect where no more than this share of it is left
CONSEQUENCE_MARGIN = 4.0  # behind a culprit, because large errors do not travel as tamely as rounding does
SWAMPING_ERROR = 0.05  # behind a culprit, an input this far off explains any result
LEFTOVERS = 0.7  # a cache that is this far off holds unrelated values, and no wrong ones
SKETCH_SPREAD = 1.3  # an estimate this close to its limit may belong on the other side
UPDATE_MARGIN = 4.0  # times the root of the gradient's error; Adam's first step on normal gradients: 1.1
VECTOR_UPDATE = 0.85  # a third of a fused attention bias has no true gradient, which Adam turns into 0.82
HIGHEST_UPDATE = 1.3  # Adam's step on unrelated gradients is 1.4 off
SKETCHED_UPDATE = 1e-6  # of the parameter's norm: what is left of sketches' own rounding when two are subtracted
SETTING_MARGIN = 8.0  # a number that differs by this many roundings was not just computed in another way
QUANTISED_SHARE = 0.25  # of the modules with weights; if fewer are quantised, that is a lone downcast
INT8_UNIT = 2.0**-6  # a step of 1/127 of the largest value, which is some 7 times the rms

_FLOAT16_SPACING = 2.0**-24
_NOISE_RUN, _WIDE = "the noise run", Doubt.WIDE.value


@dataclass(frozen=True)
class Precision:
    """How much two runs are entitled to round."""

    units: tuple[float, float]  # one rounding of the target's prevailing dtype, and of the reference's
    same_weights: bool = False  # most parameters have one dtype in both runs
    spacing: float = 0.0  # between the smallest numbers, if a run is in float16
    gradient_spacing: float = 0.0  # the same, with that run's loss scale divided out
    quantised: Mapping[str, float] = field(default_factory=dict)  # the unit of each module that quantises

    @property
    def unit(self) -> float:
        return max(self.units)


def precision_of(target: View, reference: View, loss_scales: tuple[float, float] = (1.0, 1.0)) -> Precision:
    mine, theirs = _census(target.records, target.header), _census(reference.records, reference.header)
    halves = [scale for side, scale in zip((mine, theirs), loss_scales, strict=True) if side.dtype == "float16"]
    spacings = (_FLOAT16_SPACING, _FLOAT16_SPACING / min(halves)) if halves else (0.0, 0.0)
    quantised = {path: max(unit, theirs.quantised[path]) for path, unit in mine.quantised.items() if path in theirs.quantised}
    for side in (mine, theirs):
        if len(side.quantised) > max(1.0, QUANTISED_SHARE * side.weighted):
            quantised = side.quantised | quantised
    return Precision((UNITS[mine.dtype], UNITS[theirs.dtype]), mine.weights == theirs.weights, *spacings, quantised)


class _Census(NamedTuple):
    dtype: str  # the coarsest of: that of most parameters, that of most results, and any autocast's
    weights: str | None
    quantised: dict[str, float]
    weighted: int  # how many modules have parameters


def _census(records: Sequence[Record], header: Header) -> _Census:
    parameters: list[str] = []
    results: list[str] = []
    flags: set[str] = set()
    weighted: set[str] = set()
    quantised: dict[str, float] = {}
    for record in records:
        line = record.line
        flags.update(line.flags)
        if line.phase == "optimizer":
            continue
        made = [value.content.line.dtype for value in record.outputs]
        if not (line.kind == "op" and only_moves(line.op)):
            results += made
            if given := [value.content.line.dtype for value in record.inputs if value.role == "parameter"]:
                parameters += given
                weighted.add(record.module)
        if line.kind == "module" and line.phase == "forward":
            made = [v.content.line.dtype for v in record.inputs if v.role != "activation" and len(v.shape) > 1]
        for dtype in made:
            if dtype == "int8" or dtype.startswith("float8_e") and dtype in UNITS:
                quantised[record.module] = UNITS[dtype] / 2 if dtype in UNITS else INT8_UNIT
    weights = _median(Counter(parameters))
    candidates = {flag.partition(":")[2] for flag in flags if flag.startswith("autocast:")}
    candidates |= {dtype for dtype in (weights, _median(Counter(results))) if dtype}
    if "float32" in candidates and _uses_tf32(records, header):
        candidates.add("tf32")
    dtype = max(sorted(candidates & UNITS.keys()), key=UNITS.__getitem__, default="float32")
    return _Census(dtype, weights, quantised, len(weighted))


def _median(counts: Counter[str]) -> str | None:
    """The coarsest dtype that more than half of the values are at least as coarse as. Float8 counts by module."""
    floats = sorted((d for d in counts if d in UNITS and "float8" not in d), key=UNITS.__getitem__, reverse=True)
    rest = sum(counts[dtype] for dtype in floats) / 2
    for dtype in floats:
        rest -= counts[dtype]
        if rest < 0:
            return dtype
    return None


def _uses_tf32(records: Sequence[Record], header: Header) -> bool:
    flags = header.flags
    if flags.get("float32_matmul_precision", "highest") != "highest" or flags.get("npu_matmul_hf32"):
        return True
    convolutions = (record for record in records if "conv" in record.line.op.lower() and record.outputs)
    switches = {"cuda": flags.get("cudnn_tf32"), "npu": flags.get("npu_conv_hf32", True)}
    return any(switches.get(record.outputs[0].device.partition(":")[0]) for record in convolutions)


def roundings(unit: float, hops: float) -> float:
    """The error that this many operators add, where none of them was compared."""
    return unit * math.sqrt(hops / HOPS_PER_UNIT) if hops > HOPS_PER_UNIT else unit


def unknown_past(unit: float) -> float:
    """The typical error of a value with no recorded call behind it, which may have come through a deep network."""
    return min(256 * unit, 4 * math.sqrt(unit)) / FORWARD_MARGIN


class Expected(NamedTuple):
    """What rounding would leave in a value."""

    rule: str
    error: float  # the typical relative error
    margin: float
    floor: float = 0.0  # an absolute error that does not depend on the value's size
    noise: tuple[float, float, float] | None = None  # the norm of a true zero: in the target, the reference, float32
    by_element: bool = False  # no element may stand out


def true_zero(precision: Precision, terms: float) -> tuple[float, float, float]:
    """`Expected.noise` for a sum that is zero in theory, and would have this norm if its terms did not cancel."""
    size = ZERO_MARGIN * terms
    return size * precision.units[0], size * precision.units[1], size * min(UNITS["float32"], precision.unit)


def allowance(expected: Expected, exact: bool = False) -> tuple[float, float]:
    """The error that passes, and the error beyond which a value is wrong. Between the two it is unchecked."""
    limit = expected.margin * expected.error + (0.0 if exact else 2 * SKETCH_FLOOR)
    if limit <= LEAST_CEILING:
        return limit, limit
    return min(limit, HIGHEST_CEILING, max(LEAST_CEILING, INHERITED_CEILING * expected.error)), limit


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
    if normal is not None and not normal.special and NOISE_MARGIN * normal.symmetric > allowed:
        rule, allowed = _NOISE_RUN, NOISE_MARGIN * max(normal.symmetric, PEAK_WEIGHT * normal.peak_error)
    elif error > LEAST_CEILING:
        underflows = distance.absolute <= (floor if smaller else floor / UNDERFLOW_SPACINGS)
        if (underflows and error > LEFTOVERS) or (expected.noise and _is_noise(distance, expected.noise)):
            return Outcome(Kind.WITHIN, NOISE, error, math.inf)
        if not underflows and _is_no_rounding(distance, value, expected.error):
            return Outcome(Kind.OVER, "", error, min(allowed, LEAST_CEILING))
    if error <= allowed:
        return Outcome(Kind.WITHIN, rule, error, allowed)
    is_over = error > limit and expected.error < HIGHEST_CEILING
    return Outcome(Kind.OVER, "", error, allowed) if is_over else Outcome(Kind.UNCHECKED, _WIDE, error, allowed)


def _is_noise(distance: Distance, noise: tuple[float, float, float]) -> bool:
    """Whether both are as small as a true zero would be, and unrelated.

    Exact zeros are what a broken kernel gives, so they count only beside a value that float32 would lose too.
    """
    a, b = distance.target_norm, distance.reference_norm
    if not (a and b):
        return distance.norm <= noise[2]
    is_negative = distance.absolute > 0.97 * (a + b) and distance.resize < RESIZED
    is_multiple = distance.absolute < 1.05 * abs(a - b) and distance.resize < 0.9
    return a <= noise[0] and b <= noise[1] and not (is_negative or is_multiple)


def _is_no_rounding(distance: Distance, value: Content, typical: float) -> bool:
    """Whether it is all zeros, reversed or rescaled, which rounding does not do however much it is amplified."""
    if value.size < FEW_ELEMENTS:
        return False
    if not (distance.target_norm and distance.reference_norm):
        return True
    aligned = abs(distance.target_norm - distance.reference_norm) > 0.8 * distance.absolute
    opposed = distance.absolute > REVERSED / 2 * (distance.target_norm + distance.reference_norm)
    return not is_dominated(value) and typical < LEAST_CEILING * 2 and (opposed and distance.resize < RESIZED or aligned and distance.resize > RESIZED)


def share_that_jumps(error: float, size: int, peak: float = 0.0) -> float:
    """The relative error behind a step function, such as ReLU's gradient, whose argument is off by `error`.

    A share `error` of the elements crosses the step. If there is a fair chance that any one does, it is at least one
    whole element, which may be as large as `peak` times the norm.
    """
    return max(0.5 * math.sqrt(error), max(1 / math.sqrt(size), peak / 2) if error * size > 1e-4 else 0.0)


def count_flips(value: Content, other: Content, distance: Distance) -> float:
    """How many integers differ: counted where the dumps hold them, and else estimated from their spread."""
    size = value.size
    if size <= 2**20 and (a := known_elements(value)) is not None and (b := known_elements(other)) is not None:
        return max(1.0, float(np.count_nonzero(a != b)))
    first, second = value.summary, other.summary
    if abs((first.mean or 0) - (second.mean or 0)) * size > 4 * distance.absolute and value.line.dtype != "bool":
        return size  # flips go up as often as down, and these are all shifted one way
    variance = max((each.norm or 0) ** 2 / size - (each.mean or 0) ** 2 for each in (first, second))
    step = 1.0 if value.line.dtype == "bool" else max(1.0, 2 * variance)
    return min(max(1.0, distance.absolute**2 / step), size)


def flips_explained(error: float, size: int, width: int) -> float:
    """How many of `size` choices may flip, where each `width` of them are the best of scores that are `error` off."""
    mean = size * min(MOST_FLIPS, FLIPS_PER_ERROR * error * min(width, WIDEST_CHOICE))
    return min(mean + 2 * math.sqrt(mean), MOST_FLIPS * size) + 2 if mean > 1e-3 else 0.0


def margins_explain(choices: tuple[Content, Content], scores: tuple[Content, Content], unit: float) -> bool | None:
    """Whether each index that differs points at scores that are closer than their errors. None without the scores."""
    found = [known_elements(each) if each.size <= 2**24 else None for each in (*choices, *scores)]
    width = scores[0].line.shape[-1] if scores[0].line.shape else 0
    if not width or scores[0].size != scores[1].size or choices[0].size * width % scores[0].size:
        return None
    rows = [each.reshape(scores[0].size // width, -1) for each in found if each is not None]
    if len(rows) < 4 or not all(0 <= each.min() and each.max() < width for each in rows[:2]):
        return None
    mine, theirs = (np.take_along_axis(rows[3], each.astype(np.int64), 1) for each in rows[:2])
    with np.errstate(invalid="ignore"):
        error = np.fmax.reduce(np.abs(rows[2] - rows[3]), 1, initial=0.0, keepdims=True)
        return not (np.abs(mine - theirs) > 2 * error + unit * np.abs(theirs)).any()


def offset_of(scores: Content) -> float:
    """Their rms over their standard deviation. Scores that share a large offset are told apart by fewer bits."""
    summary = scores.summary
    if not summary.norm or is_discrete(scores.line.dtype) or summary.left_out or scores.size < 2:
        return 1.0
    return 1 / math.sqrt(max(1e-8, 1 - (summary.mean or 0) ** 2 * scores.size / summary.norm**2))


def peak_share(content: Content) -> float:
    """Its largest element over its norm."""
    return largest(content.summary) / content.summary.norm if content.summary.norm else 0.0


def is_leftovers(distance: Distance) -> bool:
    return distance.special in (Special.NONFINITE, Special.SHAPE) or distance.symmetric > LEFTOVERS


def is_gross(distance: Distance) -> bool:
    """Whether it is zeros, NaN or the like, which no part of the rows can account for."""
    is_zeros = bool(distance.target_norm) != bool(distance.reference_norm)
    is_reversed = distance.absolute > 0.97 * (distance.target_norm + distance.reference_norm) and distance.resize < RESIZED
    return distance.special is Special.NONFINITE or (not distance.special and (is_zeros or is_reversed))
