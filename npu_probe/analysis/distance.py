"""How far two values are apart: exactly if both were saved, and by their sketches otherwise."""

import enum
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.thresholds import TOKEN_SPREAD
from npu_probe.analysis.token_errors import kept, on_shared_tokens, token_errors
from npu_probe.errors import DumpError
from npu_probe.layouts.tokens.rows import sketches_of
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.arrays import CHUNK, Elements, elements
from npu_probe.storage.format import ValueLine
from npu_probe.storage.records import Content
from npu_probe.summary.definition import MASK_BELOW
from npu_probe.summary.model import SKETCH_FLOOR, Summary, has_only_statistics, sketch_distance, sketch_vector
from npu_probe.summary.rows import FIELDS, NANS, NORM, SUMS

_SURELY_A_MASK = -1e8
_SUMMING_ERROR = 1e-5  # of a float32 norm over 2**16 elements
_FLOAT16_MASK = (-65700.0, -65300.0)  # float16's minimum, give or take a score
ONLY_STATISTICS_GAP = (
    "msprobe's statistics (min, max, mean, norm) can show that two tensors differ, but not that they agree: they miss "
    "elements in the wrong order, flipped signs and most small errors. So errors are lower bounds, and a fault can lie "
    "before the call that is named. Dump with its task 'tensor', or record both runs with npu_probe."
)


class Special(enum.Enum):
    """A difference that no number measures."""

    SHAPE = enum.auto()
    NONFINITE = enum.auto()
    MASK = enum.auto()


class Distance(NamedTuple):
    """How far two values are apart. Norms leave out masks, and have any loss scale divided out."""

    absolute: float  # the norm of target - reference
    target_norm: float = 0.0
    reference_norm: float = 0.0
    peak_error: float = 0.0  # some element is off by at least this share of the largest one
    exact: bool = False  # computed from the tensors, or from equal fingerprints
    identical: bool = False
    special: Special | None = None

    @property
    def error(self) -> float:
        """The relative L2 error, as results report it: relative to the reference."""
        norm = self.reference_norm or self.target_norm
        if self.special:
            return math.inf
        return self.absolute / norm if 0 < norm < math.inf else float(self.absolute > 0)

    @property
    def symmetric(self) -> float:
        """The error relative to the smaller norm, which is what is judged. Zeros are infinitely far from the rest."""
        absolute, a, b = self[:3]
        norm = a if a < b else b
        return absolute / norm if 0 < norm < math.inf else absolute and (math.inf if not norm else 1.0)

    @property
    def norm(self) -> float:
        return max(self.target_norm, self.reference_norm)

    @property
    def resize(self) -> float:
        """By what share the smaller norm falls short of the larger. Rounding scatters, and hardly changes a norm."""
        return abs(self.target_norm - self.reference_norm) / self.norm if 0 < self.norm < math.inf else 0.0

    def swapped(self) -> "Distance":
        return self._replace(target_norm=self.reference_norm, reference_norm=self.target_norm)


IDENTICAL = Distance(0.0, exact=True, identical=True)
_SPECIAL = {kind: Distance(math.inf, special=kind) for kind in Special}
OTHER_SHAPE = _SPECIAL[Special.SHAPE]


def scale(summary: Summary) -> float:
    """The norm that errors are relative to. It leaves out masks."""
    return (summary.sketch_norm if has_mask(summary) else summary.norm) or 0.0


def largest(summary: Summary) -> float:
    """The largest magnitude among the finite elements."""
    return float(max(-(summary.min or 0), summary.max or 0))


def peak_share(content: Content) -> float:
    """Its largest element over its norm."""
    return largest(content.summary) / content.summary.norm if content.summary.norm else 0.0


def has_mask(summary: Summary) -> bool:
    least = summary.min or 0
    return least <= _SURELY_A_MASK or _FLOAT16_MASK[0] <= least <= _FLOAT16_MASK[1]


def is_reshaped(a: Content, b: Content) -> bool:
    """Whether their shapes differ by more than dimensions of size 1."""
    mine, theirs = a.line, b.line
    return mine.shape != theirs.shape and bool(mine.dtype and theirs.dtype) and _squeezed(mine) != _squeezed(theirs)


class Distances:
    """Measures each pair of values once. Two shapes with as many elements are compared in row-major order."""

    def __init__(self, tokens: int = 0) -> None:
        """`tokens` is their number, if the runs were aligned by them."""
        self._tokens = tokens
        self.problems: dict[str, None] = {}  # why some values could not be read, or not be trusted
        self.loss_scales: dict[Content, float] = {}  # the gradients that may carry a loss scale, with its size
        self._known: dict[tuple[Content, Content], Distance | None] = {}

    def between(self, target: Content, reference: Content) -> Distance | None:
        """None where the dumps cannot tell."""
        key = target, reference
        if key not in self._known:
            is_by_token = self._tokens and target.line.shape[:2] == (1, self._tokens) == reference.line.shape[:2]
            self._known[key] = (self._by_token if is_by_token else self._measure)(target, reference)
        return self._known[key]

    def divide_out(self, loss_scales: dict[Content, float]) -> None:
        self.loss_scales = loss_scales
        self._known = {key: known for key, known in self._known.items() if loss_scales.keys().isdisjoint(key)}

    def factors(self, target: Content, reference: Content) -> tuple[float, float]:
        """What to multiply each by. Backward also computes values from activations alone, which carry no scale."""
        mine, theirs = self.loss_scales.get(target, 1.0), self.loss_scales.get(reference, 1.0)
        a, b = target.summary.norm, reference.summary.norm
        if mine == theirs or (a and b and abs(math.log(a / b)) < abs(math.log(a / b * theirs / mine))):
            return 1.0, 1.0
        return 1 / mine, 1 / theirs

    def of_rows(self, target: Content, reference: Content, rows: NDArray[np.bool_]) -> Distance | None:
        """Over the chosen rows alone, which make up the leading dimensions. None without tensors or row sketches."""
        factors = self.factors(target, reference)
        if (target.saved and reference.saved) or not all(each.saved or each.rows for each in (target, reference)):
            return self._from_tensors(target, reference, factors, rows)
        is_heads_first = rows.ndim == 3
        chosen = (rows[:, 0] if is_heads_first else rows).reshape(-1)
        a, b = (sketches_of(x, is_heads_first).reshape(chosen.size, -1, FIELDS)[chosen] for x in (target, reference))
        if (a != b)[..., NANS:].any():
            return _SPECIAL[Special.NONFINITE]
        a, b = a.astype(np.float64) * factors[0], b.astype(np.float64) * factors[1]
        absolute, mine, theirs = (float(np.linalg.norm(x)) for x in ((a - b)[..., :SUMS], a[..., NORM], b[..., NORM]))
        return Distance(absolute, mine, theirs)

    def of_updates(self, before: tuple[Content, Content], after: tuple[Content, Content]) -> Distance | None:
        """Between the two runs' `after - before`. Sketches are linear, so theirs give that too."""
        contents = before[0], after[0], before[1], after[1]
        if len({content.size for content in contents}) > 1 or any(content.borrowed for content in contents):
            return None
        tensors = self._elements(*contents)
        squares = np.zeros(3)
        if tensors is not None:
            for start in range(0, tensors[0].size, CHUNK):
                a, b, c, d = (each.chunk(start) for each in tensors)
                with np.errstate(invalid="ignore"):
                    squares += _squares(np.nan_to_num(b - a), np.nan_to_num(d - c), False, 1.0)
        else:
            sketches = [vector for content in contents if (vector := sketch_vector(content.summary)) is not None]
            if len(sketches) < 4:
                return None
            squares += _squares(sketches[1] - sketches[0], sketches[3] - sketches[2], False, 1.0)
        absolute, target_norm, reference_norm = map(math.sqrt, squares)
        return Distance(absolute, target_norm, reference_norm, exact=tensors is not None)

    def _by_token(self, target: Content, reference: Content) -> Distance | None:
        """Over the tokens that both have. It is no less than a share of the worst token's error."""
        if (both := on_shared_tokens(target, reference)) is None:
            return None
        try:
            with kept(both[0]), kept(both[1]):
                found = self._measure(*both)
                if not found or not found.absolute or found.special or is_discrete(target.line.dtype):
                    return found
                errors = token_errors(*both, self.factors(target, reference))
        except DumpError as error:
            self.problems[str(error)] = None
            return None
        if errors is None:  # sketches of rows that were cut otherwise say nothing of each other
            return found if target.saved else None
        spread = TOKEN_SPREAD + math.log10(max(self._tokens, 30))
        worst = float(errors.relative.max()) * min(found.target_norm, found.reference_norm) / spread
        whole = found.absolute if found.exact else float(np.linalg.norm(errors.absolute))
        return found._replace(absolute=max(whole, worst))

    def _measure(self, target: Content, reference: Content) -> Distance | None:
        mine, theirs = target.line, reference.line
        if mine.shape != theirs.shape and is_reshaped(target, reference) and target.size != reference.size:
            return OTHER_SHAPE
        factors = self.factors(target, reference) if self.loss_scales else (1.0, 1.0)
        if target.borrowed or reference.borrowed:
            if target.base and reference.base and _same_window(target, target.base, reference, reference.base):
                return self.between(target.base, reference.base)
            return self._from_tensors(target, reference, factors)
        a, b = target.summary, reference.summary
        if a.fingerprint is not None and a.fingerprint == b.fingerprint and mine.dtype == theirs.dtype:
            return IDENTICAL
        if (a.reason or b.reason) and (has_only_statistics(a) or has_only_statistics(b)):
            self.problems[ONLY_STATISTICS_GAP] = None
            return _from_statistics(target, reference)
        if a.nan_count is None or b.nan_count is None:
            bits_differ = a.fingerprint is not None and b.fingerprint is not None and mine.dtype == theirs.dtype
            return Distance(1.0, 1.0, 1.0) if bits_differ else None
        if _is_mask_in_two_forms(target, reference) or _is_mask_in_two_forms(reference, target):
            return None
        if a.left_out is not None or b.left_out is not None or a.inf_count != b.inf_count or a.nan_count != b.nan_count:
            if _nonfinite_differs(a, b):
                return _SPECIAL[Special.NONFINITE]
            if a.left_out != b.left_out and (has_mask(a) or has_mask(b)) and _is_one_sided(a, b):
                return _SPECIAL[Special.MASK]
            if (found := _of_huge_negatives(a, b)) is not None:
                return found
        return self._from_tensors(target, reference, factors) or _from_sketches(target, reference, factors)

    def _elements(self, *contents: Content) -> list[Elements] | None:
        if not all(content.saved for content in contents):
            return None
        try:
            found = [each for content in contents if (each := elements(content)) is not None]
        except DumpError as error:
            self.problems[str(error)] = None
            return None
        return found if len(found) == len(contents) and len({each.size for each in found}) == 1 else None

    def _from_tensors(
        self, target: Content, reference: Content, factors: tuple[float, float], rows: NDArray[np.bool_] | None = None
    ) -> Distance | None:
        if not target.saved or (tensors := self._elements(target, reference)) is None:
            return None
        a, b = tensors if rows is None else (each.rows(rows) for each in tensors)
        masks = has_mask(target.summary) or has_mask(reference.summary)
        # Squares of float64 values can overflow or vanish, so they are taken in units of the largest value.
        peak = 0.0 if masks else max(largest(target.summary) * factors[0], largest(reference.summary) * factors[1])
        squares, worst = np.zeros(3), 0.0
        for start in range(0, a.size, CHUNK):
            with np.errstate(invalid="ignore", over="ignore"):
                x, y = a.chunk(start) * factors[0], b.chunk(start) * factors[1]
                squares += _squares(x, y, masks, peak or 1.0)
                worst = np.fmax.reduce(np.abs(x - y), initial=worst) if peak else 0.0
        if math.isnan(squares[0]):
            return _SPECIAL[Special.NONFINITE]
        absolute, target_norm, reference_norm = (math.sqrt(square) * (peak or 1.0) for square in squares)
        same_dtype = target.line.dtype == reference.line.dtype
        if is_discrete(target.line.dtype) and same_dtype and not (target.borrowed or reference.borrowed):
            absolute = max(absolute, float(rows is None))  # the fingerprints differ, though float64 may not show it
        return Distance(absolute, target_norm, reference_norm, float(worst) / peak if peak else 0.0, exact=True)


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


def _nonfinite_differs(a: Summary, b: Summary) -> bool:
    """-inf on one side may stand for a finite mask on the other, if it stands in the same places."""
    if a.nan_count != b.nan_count:
        return True
    if a.left_out == b.left_out:
        return a.inf_count != b.inf_count and not (has_mask(a) or has_mask(b))
    return a.inf_count != b.inf_count or (bool(a.nan_count or a.inf_count) and not (a.masked_count or b.masked_count))


def _of_huge_negatives(a: Summary, b: Summary) -> Distance | None:
    """Masks of different sizes mean the same. But with nothing beside them, varying values are data."""
    if (
        a.sketch_norm
        or b.sketch_norm
        or (a.min == a.max and b.min == b.max)
        or not (a.max and b.max and a.norm and b.norm)
    ):
        return None
    found = Distance(abs(a.norm - b.norm), a.norm, b.norm)
    return found if has_mask(a) and has_mask(b) and found.symmetric > 0.02 else None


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


def _from_statistics(target: Content, reference: Content) -> Distance | None:
    """A lower bound. The other tool sums in the tensor's own dtype, so that much proves nothing."""
    a, b, size = target.summary, reference.summary, target.size
    if a.nan_count is None or b.nan_count is None:
        return None
    if bool(a.nan_count) != bool(b.nan_count):
        return _SPECIAL[Special.NONFINITE]
    if a.nan_count or has_mask(a) or has_mask(b) or (a.inf_count and b.inf_count):
        return None
    if a.inf_count or b.inf_count:
        return _SPECIAL[Special.NONFINITE]
    rough = (UNITS.get(each.line.dtype, 0.0) for each in (target, reference) if has_only_statistics(each.summary))
    slack = 2 * max(rough) + _SUMMING_ERROR * math.sqrt(1 + size / 2**16)
    norm = b.norm or a.norm or max(largest(b), largest(a)) * math.sqrt(size)
    bounds = [abs(x - y) for x, y in ((a.min, b.min), (a.max, b.max)) if x is not None and y is not None]
    for x, y, weight in ((a.norm, b.norm, 1.0), (a.mean, b.mean, math.sqrt(size))):
        if x is not None and y is not None:
            bounds.append(abs(x - y) * weight - slack * norm)
    return Distance(max(0.0, *bounds), a.norm or norm, norm) if bounds else None


def _from_sketches(target: Content, reference: Content, factors: tuple[float, float]) -> Distance | None:
    a, b = target.summary, reference.summary
    if a.sketch is None or b.sketch is None:
        return None
    x, y = factors
    distance = sketch_distance(a, b) if x == y else float(np.linalg.norm(_sums(a) * x - _sums(b) * y))
    assert distance is not None
    if is_discrete(target.line.dtype) and is_discrete(reference.line.dtype):
        if target.line.dtype == reference.line.dtype and a.fingerprint and b.fingerprint:
            distance = max(distance, 1.0)
        elif distance <= SKETCH_FLOOR * scale(b) and (a.min, a.max) == (b.min, b.max):
            distance = 0.0
    if (a.masked_count or b.masked_count) and (has_mask(a) or has_mask(b)) and _is_one_sided(a, b):
        return Distance(distance, (a.sketch_norm or 0.0) * x, (b.sketch_norm or 0.0) * y)
    # The statistics bound the distance from below. They also see what the sketch leaves out.
    mine, theirs = (a.norm or 0.0) * x, (b.norm or 0.0) * y
    low, their_low, high, their_high = (a.min or 0) * x, (b.min or 0) * y, (a.max or 0) * x, (b.max or 0) * y
    worst = max(abs(low - their_low), abs(high - their_high))
    bound = max(abs(mine - theirs), worst)
    if (mine or theirs) and not (a.sketch_norm or b.sketch_norm) and bound < 0.1 * max(mine, theirs):
        return None  # all of it is too large for the sketch, and statistics alone cannot pass it
    if a.left_out != b.left_out:  # an element that rounding moved over the mask limit counts in full
        crossed = max(1, abs(a.masked_count - b.masked_count), (a.masked_count + b.masked_count) // 50)
        distance = math.sqrt(max(0.0, distance**2 - 4 * crossed * (MASK_BELOW * max(x, y)) ** 2))
    return Distance(max(distance, bound), mine, theirs, worst and worst / max(-low, -their_low, high, their_high))


def _sums(summary: Summary) -> NDArray[np.float64]:
    vector = sketch_vector(summary)
    assert vector is not None
    return vector


def constant_factor(target: Content, reference: Content, unexplained: float) -> float | None:
    """The factor that turns the reference into the target, if it leaves at most this share of the error."""
    a, b = sketch_vector(target.summary), sketch_vector(reference.summary)
    return None if a is None or b is None or target.size < 4 else factor_between(a, b, unexplained)


def factor_between(a: NDArray[np.float64], b: NDArray[np.float64], unexplained: float) -> float | None:
    """The same, for two sketches."""
    if not b.any():
        return None
    factor = float(a @ b / (b @ b))
    return factor if np.linalg.norm(a - factor * b) < unexplained * np.linalg.norm(a - b) else None


def is_dominated(content: Content) -> bool:
    """Whether a few elements make up its norm, so that its relative error says little about the others."""
    return peak_share(content) > 0.25
