"""How far two values are apart: exactly if both were saved, and by their sketches otherwise."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.arrays import CHUNK, elements
from npu_probe.errors import DumpError
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.format import ValueLine
from npu_probe.storage.records import Content
from npu_probe.summary.definition import MASK_BELOW
from npu_probe.summary.model import SKETCH_FLOOR, Summary, has_only_statistics, sketch_distance

_SURELY_A_MASK = -1e8
_SUMMING_ERROR = 1e-5  # of a float32 norm over 2**16 elements
_FLOAT16_MASK = (-65700.0, -65300.0)  # float16's minimum, give or take a score
ONLY_STATISTICS_GAP = (
    "msprobe's statistics (min, max, mean, norm) can show that two tensors differ, but not that they agree: they miss "
    "elements in the wrong order, flipped signs and most small errors. So errors are lower bounds, and a fault can lie "
    "before the call that is named. Dump with its task 'tensor', or record both runs with npu_probe."
)


class Difference(NamedTuple):
    error: float  # `absolute` relative to the reference's norm; infinite if there is no such measure
    absolute: float  # the norm of target - reference
    identical: bool = False
    exact: bool = False  # computed from the tensors, or from equal fingerprints
    special: str | None = None  # "shape", "nonfinite" or "mask"


IDENTICAL = Difference(0.0, 0.0, identical=True, exact=True)


def _special(kind: str) -> Difference:
    return Difference(math.inf, math.inf, special=kind)


def scale(summary: Summary) -> float:
    """The norm that errors are relative to. It leaves out masks."""
    return (summary.sketch_norm if _has_mask(summary) else summary.norm) or 0.0


def _has_mask(summary: Summary) -> bool:
    least = summary.min or 0
    return least <= _SURELY_A_MASK or _FLOAT16_MASK[0] <= least <= _FLOAT16_MASK[1]


def _relative(absolute: float, target_norm: float, reference_norm: float, exact: bool) -> Difference:
    norm = reference_norm or target_norm
    return Difference(absolute / norm if norm and math.isfinite(norm) else float(absolute > 0), absolute, exact=exact)


class Differences:
    """Remembers its answers, and what it could not read."""

    def __init__(self) -> None:
        self._known: dict[tuple[Content, Content], Difference | None] = {}
        self.problems: dict[str, None] = {}

    def between(self, target: Content, reference: Content) -> Difference | None:
        """None where the dumps cannot tell."""
        key = target, reference
        if key not in self._known:
            self._known[key] = self._measure(target, reference)
        return self._known[key]

    def _measure(self, target: Content, reference: Content) -> Difference | None:
        mine, theirs = target.line, reference.line
        if mine.shape != theirs.shape and mine.dtype and theirs.dtype and _squeezed(mine) != _squeezed(theirs):
            return _special("shape")
        if _is_mask_in_two_forms(target, reference) or _is_mask_in_two_forms(reference, target):
            return None
        if target.borrowed or reference.borrowed:
            if target.base and reference.base and _same_window(target, target.base, reference, reference.base):
                return self.between(target.base, reference.base)
            return self._from_tensors(target, reference)
        a, b = target.summary, reference.summary
        if a.fingerprint is not None and a.fingerprint == b.fingerprint and mine.dtype == theirs.dtype:
            return IDENTICAL
        if has_only_statistics(a) or has_only_statistics(b):
            self.problems[ONLY_STATISTICS_GAP] = None
            return _from_statistics(target, reference)
        if a.nan_count is None or b.nan_count is None:
            bits_differ = a.fingerprint is not None and b.fingerprint is not None and mine.dtype == theirs.dtype
            return Difference(1.0, 1.0) if bits_differ else None
        if _nonfinite_differs(a, b):
            return _special("nonfinite")
        if a.left_out != b.left_out and (_has_mask(a) or _has_mask(b)) and _is_one_sided(a, b):
            return _special("mask")
        return _of_huge_negatives(a, b) or self._from_tensors(target, reference) or _from_sketches(target, reference)

    def _from_tensors(self, target: Content, reference: Content) -> Difference | None:
        if not (target.saved and reference.saved):
            return None
        try:
            a, b = elements(target), elements(reference)
        except DumpError as error:
            self.problems[str(error)] = None
            return None
        if a is None or b is None or a.size != b.size:
            return None
        masks = _has_mask(target.summary) or _has_mask(reference.summary)
        # Squares of float64 values can overflow or vanish, so they are taken in units of the largest value.
        unit = 1.0 if masks else max(_largest(target.summary), _largest(reference.summary)) or 1.0
        squares = np.zeros(3)
        for start in range(0, a.size, CHUNK):
            squares += _squares(a.chunk(start), b.chunk(start), masks, unit)
        if math.isnan(squares[0]):
            return _special("nonfinite")
        absolute, target_norm, reference_norm = (math.sqrt(square) * unit for square in squares)
        if is_discrete(target.line.dtype) and target.line.dtype == reference.line.dtype and not target.borrowed:
            absolute = max(absolute, 1.0)  # the fingerprints differ, though float64 may not show it
        return _relative(absolute, target_norm, reference_norm, exact=True)


def _is_mask_in_two_forms(boolean: Content, additive: Content) -> bool:
    """One attention kernel takes True and False, another 0 and a huge negative number. Their results tell."""
    if boolean.line.dtype != "bool" or is_discrete(additive.line.dtype):
        return False
    summary = additive.summary
    return (summary.max or 0) <= 0 and not summary.sketch_norm


def _squeezed(line: ValueLine) -> list[int]:
    return [size for size in line.shape if size != 1]


def _same_window(a: Content, a_base: Content, b: Content, b_base: Content) -> bool:
    return (a.line.stride, a_base.line.shape, a_base.line.stride) == (
        b.line.stride,
        b_base.line.shape,
        b_base.line.stride,
    )


def _largest(summary: Summary) -> float:
    return float(max(abs(summary.min or 0), abs(summary.max or 0)))


def _nonfinite_differs(a: Summary, b: Summary) -> bool:
    """-inf on one side may stand for a finite mask on the other, if it stands in the same places."""
    if a.nan_count != b.nan_count:
        return True
    if a.left_out == b.left_out:
        return a.inf_count != b.inf_count and not (_has_mask(a) or _has_mask(b))
    return a.inf_count != b.inf_count or (bool(a.nan_count or a.inf_count) and not (a.masked_count or b.masked_count))


def _of_huge_negatives(a: Summary, b: Summary) -> Difference | None:
    """Masks of different sizes mean the same. But with nothing beside them, varying values are data."""
    if a.sketch_norm or b.sketch_norm or a.min == a.max or not (a.max and b.max and a.norm and b.norm):
        return None
    found = _relative(abs(a.norm - b.norm), a.norm, b.norm, exact=False)
    return found if _has_mask(a) and _has_mask(b) and found.error > 0.02 else None


def _is_one_sided(a: Summary, b: Summary) -> bool:
    """Data that is merely huge is huge on both sides of zero. A mask is not."""
    return max(a.max or 0, b.max or 0) < -MASK_BELOW


def _squares(a: NDArray[np.float64], b: NDArray[np.float64], masks: bool, unit: float) -> list[float]:
    """Of the difference, the target and the reference. NaN if they are non-finite in different ways."""
    counted = np.isfinite(a) & np.isfinite(b)
    if masks:
        counted &= (a > MASK_BELOW) | (b > MASK_BELOW)
    if not counted.all():
        rest_a, rest_b = a[~counted], b[~counted]
        agree = (rest_a == rest_b) | (np.isnan(rest_a) & np.isnan(rest_b))
        if not (agree | (masks & (rest_a <= MASK_BELOW) & (rest_b <= MASK_BELOW))).all():
            return [math.nan] * 3
        a, b = a[counted], b[counted]
    a, b = a / unit, b / unit
    with np.errstate(over="ignore"):
        return [float(np.einsum("i,i->", each, each)) for each in (a - b, a, b)]


def _from_statistics(target: Content, reference: Content) -> Difference | None:
    """A lower bound. The other tool sums in the tensor's own dtype, so that much proves nothing."""
    a, b, size = target.summary, reference.summary, target.size
    if a.nan_count is None or b.nan_count is None:
        return None
    if bool(a.nan_count) != bool(b.nan_count):
        return _special("nonfinite")
    if a.nan_count or _has_mask(a) or _has_mask(b) or (a.inf_count and b.inf_count):
        return None
    if a.inf_count or b.inf_count:
        return _special("nonfinite")
    rough = (UNITS.get(each.line.dtype, 0.0) for each in (target, reference) if has_only_statistics(each.summary))
    slack = 2 * max(rough) + _SUMMING_ERROR * math.sqrt(1 + size / 2**16)
    norm = b.norm or a.norm or max(_largest(b), _largest(a)) * math.sqrt(size)
    bounds = [abs(x - y) for x, y in ((a.min, b.min), (a.max, b.max)) if x is not None and y is not None]
    for x, y, weight in ((a.norm, b.norm, 1.0), (a.mean, b.mean, math.sqrt(size))):
        if x is not None and y is not None:
            bounds.append(abs(x - y) * weight - slack * norm)
    return _relative(max(0.0, *bounds), norm, norm, exact=False) if bounds else None


def _from_sketches(target: Content, reference: Content) -> Difference | None:
    a, b = target.summary, reference.summary
    distance = sketch_distance(a, b)
    if distance is None:
        return None
    if is_discrete(target.line.dtype) and is_discrete(reference.line.dtype):
        if target.line.dtype == reference.line.dtype and a.fingerprint and b.fingerprint:
            distance = max(distance, 1.0)
        elif distance <= SKETCH_FLOOR * scale(b) and (a.min, a.max) == (b.min, b.max):
            distance = 0.0
    if (_has_mask(a) or _has_mask(b)) and _is_one_sided(a, b):
        return _relative(distance, a.sketch_norm or 0.0, b.sketch_norm or 0.0, exact=False)
    # The statistics bound the distance from below. They also see what the sketch leaves out.
    bound = max(abs((x or 0) - (y or 0)) for x, y in ((a.norm, b.norm), (a.min, b.min), (a.max, b.max)))
    by_statistics = _relative(bound, a.norm or 0.0, b.norm or 0.0, exact=False)
    if (a.norm or b.norm) and not (a.sketch_norm or b.sketch_norm) and by_statistics.error < 0.1:
        return None  # all of it is too large for the sketch, and statistics alone cannot pass it
    if a.left_out != b.left_out:  # an element that rounding moved over the mask limit counts in full
        crossed = max(1, abs(a.masked_count - b.masked_count), (a.masked_count + b.masked_count) // 50)
        distance = math.sqrt(max(0.0, distance**2 - 4 * crossed * MASK_BELOW**2))
    return _relative(max(distance, bound), a.norm or 0.0, b.norm or 0.0, exact=False)
