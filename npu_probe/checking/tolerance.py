"""How far one result may lie from its float64 reference, as a whole and in each element."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from npu_probe.checking import operators
from npu_probe.checking.calls import OperatorCall, Tensors, dtype_name, is_inexact, wide
from npu_probe.numerics.dtypes import ROUNDOFF, TYPICAL_SHARE, UNITS, real_dtype, reduced_precision

# Factors on the unit roundoff. One kernel is held against the exact result here, so its unit must cover the longest
# sum that it may accumulate in its own dtype: 256 roundings are a running sum of about 65,000 terms. float64 is also
# the reference's dtype, and has that error twice. Hardware may truncate to TF32, which doubles a rounding.
_ROUNDINGS = {"float32": 2**8, "float64": 2**13, "tf32": 2}

GROSS = 0.25  # a relative error beyond this is no matter of precision
_MARGIN = 2.0  # times the typical rounding of the result: a few roundings in a row are healthy
_CHANGE_MARGIN = 1.25  # times the change that perturbed inputs cause
_CPU_MARGIN = 2.0  # times the error of torch's CPU kernel
_OWN_MARGIN = 6.0  # times an element's own rounding and change
_SHARED_MARGIN = 2.0  # times those of a large element: an approximated function has an absolute error near its zeros
_LARGE_QUANTILE = 0.9
_MOST_EXCUSED = 0.1  # the relative error that ill-conditioning or the CPU kernel alone may excuse in an element
_HUGE = 1e9  # from here up, an element hides the others in a norm
_LEAST_MASK = 5e3  # additive masks begin at -1e4
_LARGEST_PERTURBED = 1e30  # such a mask absorbs what is added to it, in float64 too
_SAMPLES = 65521  # a prime, so that it lines up with no dimension


def _unit(name: str) -> float:
    return ROUNDOFF[name] * _ROUNDINGS.get(name, 1)


def unit_of(dtype: torch.dtype) -> float:
    """The relative error that a kernel may have in a result of this dtype."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    name = real_dtype(dtype_name(dtype))
    return _unit(name) if name in ROUNDOFF else torch.finfo(dtype).eps / 2


def working_unit(call: OperatorCall, flags: Mapping[str, Any]) -> float:
    """The relative rounding that a kernel is entitled to: that of its coarsest result, or of its finest input."""
    units = [unit_of(each.dtype) for each in call.outputs.values()]
    finest = min((unit_of(each.dtype) for each in call.inputs.values() if is_inexact(each)), default=0.0)
    kind = operators.product_kind(call.op)
    if kind is not None and (reduced := reduced_precision(kind, call.device, flags)):
        units.append(_unit(reduced))
    return max(*units, min(finest, _unit("bfloat16")), _unit("float64"))  # nothing computes in float8


def perturbed(inputs: Tensors, unit: float, generator: torch.Generator) -> Tensors:
    """The inputs, with each element moved about as far as one more rounding would move it."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        count = tensor.numel()
        if not count or not is_inexact(tensor):
            return tensor
        noise = torch.empty(min(count, _SAMPLES), dtype=torch.float64)
        noise.uniform_(-1, 1, generator=generator).mul_(unit * TYPICAL_SHARE * math.sqrt(3)).add_(1)
        moved = noise.repeat(-(-count // len(noise)))[:count].view(tensor.shape).to(tensor.dtype).mul_(tensor)
        if tensor.is_complex() or max(map(abs, map(float, tensor.aminmax()))) < _LARGEST_PERTURBED:
            return moved
        return moved.where(tensor.abs() < _LARGEST_PERTURBED, tensor)

    return {path: move(tensor) for path, tensor in inputs.items()}


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to(wide(tensor.dtype))
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()


def _norm(tensor: torch.Tensor) -> float:
    """The L2 norm, also where the squares would overflow or vanish."""
    norm = float(torch.linalg.vector_norm(tensor))
    if 1e-140 < norm < math.inf or not tensor.numel() or not 0 < (largest := float(tensor.abs().max())) < math.inf:
        return norm
    return largest * float(torch.linalg.vector_norm(tensor / largest))


class WrongElements(NamedTuple):
    number: int
    worst: int  # a flat index
    bound: float  # how far off that element may be
    share: float  # of the L2 error, what they make up


class Deviation:
    """How far one result is from its reference, and how far it may be.

    Three tests apply, and none excuses a failure of another: NaN and infinities must match, the L2 error must be
    within its allowance, and so must each element's error. `add_perturbed` and `add_cpu_result` widen the allowances.
    With a unit of zero, floating elements must be equal, as integers must.
    """

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, unit: float) -> None:
        self.is_discrete = not is_inexact(actual) or not unit
        self._actual = actual
        self._unit = 0.0 if self.is_discrete else unit
        self._underflow = 0.0
        self._expected = _real(expected)
        self._off = (_real(actual) - self._expected).abs_()
        self._finite: torch.Tensor | None = None  # where both are; None for everywhere
        self._unmasked: torch.Tensor | None = None
        self._mismatched = self._overflows = torch.zeros(0, dtype=torch.bool)
        if is_inexact(actual) and self.is_discrete:
            same = torch.isclose(_real(actual), self._expected, rtol=0, atol=0, equal_nan=True)
            self._off.nan_to_num_(1.0, 1.0).masked_fill_(same, 0)
            self._expected = self._expected.nan_to_num(0.0, 0.0, 0.0)
        elif self.is_discrete:
            # float64 cannot hold every int64.
            self._off = (actual != expected).flatten() * self._off.nan_to_num_(1.0).clamp_(min=1)
        else:
            info = torch.finfo(actual.dtype)
            self._underflow = info.tiny * (info.eps if info.tiny > 1e-30 else 1)  # wide exponents may flush to zero
            low, high = map(float, self._expected.aminmax())
            if not (math.isfinite(_norm(self._off)) and max(-low, high) < min(_LEAST_MASK, info.max)):
                self._set_extremes_aside(actual.dtype)
        self._in_norm = self._unmasked if self._unmasked is not None and self._expected[self._unmasked].any() else None
        self._size, self._distance = self._norm(self._expected), self._norm(self._off)
        self._changes = self._cpu_errors = self._off.new_zeros(())  # of each element; of the changes, the largest
        self._distances: list[float] = []  # of each perturbed run
        self._cpu_distance = 0.0

    def _set_extremes_aside(self, dtype: torch.dtype) -> None:
        """Match NaN and infinities by kind and sign, and keep them and masks out of all norms."""
        actual, expected, largest = _real(self._actual), self._expected, torch.finfo(dtype).max
        self._overflows = expected.isfinite() & (expected.abs() >= largest * (1 - self._unit))
        too_large = expected.abs() > largest  # a mask of exactly the largest number must stay finite
        agree = (actual.isnan() & expected.isnan()) | (too_large & (actual == expected.sign() * math.inf))
        if not torch.tensor(math.inf).to(dtype).to(wide(dtype)).isinf():  # such a dtype saturates, or gives NaN
            agree |= too_large & (actual.isnan() | (actual == expected.sign() * largest))
        self._finite = actual.isfinite() & expected.isfinite() & ~agree
        self._mismatched = ~self._finite & ~agree
        self._off.masked_fill_(~self._finite, 0)
        self._expected = expected = expected.masked_fill(~self._finite, 0)
        masks = (expected.abs() >= _HUGE) | (expected < -max(_LEAST_MASK, 100 * float(expected.max())))
        self._unmasked = self._finite & ~masks

    def _norm(self, elements: torch.Tensor) -> float:
        return _norm(elements if self._in_norm is None else elements[self._in_norm])

    def _large(self, magnitudes: torch.Tensor) -> float:
        """The size of a large element. It is a quantile, so that neither zeros, masks nor outliers set it."""
        sample = magnitudes if self._unmasked is None else magnitudes[self._unmasked]
        sample = sample[sample > 0]
        if len(sample) > _SAMPLES:
            sample = sample[torch.arange(_SAMPLES) * len(sample) // _SAMPLES]
        return float(sample.kthvalue(1 + int(_LARGE_QUANTILE * (len(sample) - 1))).values) if len(sample) else 0.0

    def _errors_of(self, result: torch.Tensor) -> torch.Tensor:
        errors = (_real(result) - self._expected).abs_().nan_to_num_(0.0, 0.0)
        return errors if self._finite is None else errors.masked_fill_(~self._finite, 0)

    def add_perturbed(self, result: torch.Tensor) -> None:
        """Allow for the change that one more rounding of the inputs makes to the reference."""
        changes = self._errors_of(result)
        self._distances.append(self._norm(changes))
        self._changes = torch.maximum(self._changes, changes)

    def add_cpu_result(self, result: torch.Tensor) -> None:
        """Allow for the error of torch's CPU kernel in the recorded dtype: some round more than once."""
        if self.is_discrete:
            self._off.masked_fill_((result == self._actual).flatten(), 0)
            return
        if self.nonfinite:  # only where the exact result is finite, and too large for the dtype
            mine, theirs = _real(self._actual), _real(result)
            self._mismatched &= ~(self._overflows & ((mine == theirs) | (mine.isnan() & theirs.isnan())))
        errors = self._errors_of(result)
        if self._norm(errors) <= max(GROSS * self._size, self._l2_allowance(1.0)):
            # The CPU kernel may be the faulty one, so an element that is plainly wrong in it sets no standard.
            wrong = self._is_far(errors) & (errors > self._without_cpu(1.0))
            self._cpu_errors = errors.masked_fill_(wrong, 0)
            self._cpu_distance = self._norm(self._cpu_errors)

    def _is_far(self, errors: torch.Tensor) -> torch.Tensor:
        magnitudes = self._expected.abs()
        return errors > _MOST_EXCUSED * magnitudes.clamp_(min=self._large(magnitudes))

    @property
    def nonfinite(self) -> int:
        """How many elements are NaN or infinite on one side only, or of another kind or sign."""
        return int(self._mismatched.sum())

    @property
    def first_nonfinite(self) -> int:
        """The flat index of the first of those."""
        return int(self._mismatched.byte().argmax())

    @property
    def error(self) -> float:
        """The relative L2 error."""
        if self.nonfinite or (self._distance and not self._size):
            return math.inf
        return self._distance / self._size if self._size else 0.0

    @property
    def _change(self) -> float:
        return math.hypot(*self._distances) / math.sqrt(len(self._distances) or 1)

    @property
    def sensitivity(self) -> float:
        """The relative change of the result for each relative change of the inputs."""
        rounding = self._size * self._unit * TYPICAL_SHARE
        return self._change / rounding if rounding else 0.0

    def _l2_allowance(self, share_of_change: float) -> float:
        allowed = _MARGIN * self._unit * TYPICAL_SHARE * self._size + _CHANGE_MARGIN * share_of_change * self._change
        if self._distance > allowed:  # an error that rests on few elements does not average out
            allowed *= 1 + 1.5 * self._norm((self._off / self._distance).square_())
        return max(allowed, _CPU_MARGIN * self._cpu_distance) + self._underflow * math.sqrt(len(self._off))

    def _element_allowances(self, share_of_change: float) -> torch.Tensor:
        if self.is_discrete:
            return self._changes.expand_as(self._off)
        allowances = self._without_cpu(share_of_change)
        if not self._cpu_errors.dim() or not (beyond := self._cpu_errors > allowances).any():
            return allowances
        # Another backend has the CPU's errors in other elements, so the worst of them widens every allowance.
        full = self._without_cpu(1.0)
        return allowances.maximum(full * (_CPU_MARGIN * (self._cpu_errors / full)[beyond].max()))

    def _without_cpu(self, share_of_change: float) -> torch.Tensor:
        own = self._expected.abs().mul_(self._unit * TYPICAL_SHARE).add_(self._changes, alpha=share_of_change)
        shared = _SHARED_MARGIN * self._large(own) + self._underflow
        return own.mul_(_OWN_MARGIN).add_(shared)

    @property
    def allowed(self) -> float:
        """The relative L2 error that passes."""
        return self._l2_allowance(1.0) / self._size if self._size and not self.is_discrete else 0.0

    @property
    def is_off_overall(self) -> bool:
        return not self.is_discrete and self._distance > self._l2_allowance(1.0)

    def _is_rounded_once(self) -> bool:
        """Whether no element is further off than its own rounding. Most results are, which saves the other tests."""
        return bool((self._off <= self._expected.abs().mul_(self._unit).add_(self._underflow)).all())

    def wrong_elements(self) -> WrongElements | None:
        """Those beyond their own allowance."""
        if self._is_rounded_once():
            return None
        allowances = self._element_allowances(1.0)
        excess = self._off - allowances
        number, worst = int((excess > 0).sum()), int(excess.argmax())
        if not number:
            return None
        return WrongElements(number, worst, float(allowances[worst]), _norm(self._off[excess > 0]) / _norm(self._off))

    def fails(self) -> bool:
        return bool(self.nonfinite or self.is_off_overall or self.wrong_elements())

    def is_undecided(self) -> bool:
        """Whether it is far off, and nothing but ill-conditioning excuses that. Zeros would pass in the same way.

        A result that cancels to the error of a float32 accumulator, as the gradient of a key's bias does, is right.
        """
        if self.is_discrete or self._is_rounded_once():
            return False
        share = min(1.0, UNITS["float32"] / self._unit)
        if self._distance > max(_MOST_EXCUSED * self._size, self._l2_allowance(share)):
            return True
        far = self._is_far(self._off)
        return bool(far.any() and (self._off > self._element_allowances(share))[far].any())
