"""How far one result may lie from its float64 reference."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from npu_probe.checking import operators
from npu_probe.checking.calls import OperatorCall, Tensors, wide

# Half types get one rounding, because kernels are expected to accumulate in float32. The wide types get hundreds,
# because they accumulate in themselves.
_WIDE_UNITS = {32: 2.0**-16, 64: 2.0**-40}
_TYPICAL = 0.43  # the root mean square of rounding errors, as a share of their bound
_MARGIN = 2.0  # times the rounding of the result: a few roundings in a row are healthy
_MOVE_MARGIN = 1.25  # times the change that perturbed inputs cause
_ELEMENT_MARGIN = 16.0
_MASK = 1e9  # from here up, an element would drown the others in a norm
_LARGEST_PERTURBED = 1e30  # such a mask absorbs what is added to it, in float64 too
_NOISE_PERIOD = 65521  # a prime, so that it lines up with no dimension
_PRODUCTS = {"mm", "bmm", "addmm", "addbmm", "baddbmm", "matmul", "linear"}


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _unit(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return _WIDE_UNITS.get(info.bits, info.eps / 2)


def working_unit(call: OperatorCall, flags: Mapping[str, Any]) -> float:
    """The relative rounding that a kernel is entitled to: that of its coarsest result, or of its finest input."""
    units = [_unit(each.dtype) for each in call.outputs.values() if is_inexact(each)]
    finest = min((_unit(each.dtype) for each in call.inputs.values() if is_inexact(each)), default=0.0)
    family, device = operators.family(call.op), call.device.partition(":")[0]
    if family in _PRODUCTS:
        precision = flags.get("float32_matmul_precision")
        reduced = precision == "high" or (device == "npu" and flags.get("npu_matmul_hf32"))
        units.append(2.0**-8 if precision == "medium" else 2.0**-10 if reduced else 0.0)
    elif family == "convolution":
        reduced = {"cuda": flags.get("cudnn_tf32"), "npu": flags.get("npu_conv_hf32", True)}.get(device)
        units.append(2.0**-10 if reduced else 0.0)
    return max(*units, min(finest, 2.0**-8), _WIDE_UNITS[64])


def perturbed(inputs: Tensors, unit: float, generator: torch.Generator) -> Tensors:
    """Each element moves about as far as one more rounding would move it."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        count = tensor.numel()
        if not count or not is_inexact(tensor):
            return tensor
        noise = torch.empty(min(count, _NOISE_PERIOD), dtype=torch.float64)
        noise.uniform_(-1, 1, generator=generator).mul_(unit * _TYPICAL * math.sqrt(3)).add_(1)
        moved = noise.repeat(-(-count // len(noise)))[:count].view(tensor.shape).to(tensor.dtype).mul_(tensor)
        if tensor.is_complex() or max(map(abs, map(float, tensor.aminmax()))) < _LARGEST_PERTURBED:
            return moved
        return moved.where(tensor.abs() < _LARGEST_PERTURBED, tensor)

    return {path: move(tensor) for path, tensor in inputs.items()}


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to(wide(tensor.dtype))
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


class Deviation:
    """One result against its reference. The perturbed runs that it is shown widen what is allowed."""

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, unit: float) -> None:
        self.is_discrete = not is_inexact(actual)
        self._unit = 0.0 if self.is_discrete else unit
        self._floor = 0.0
        self._expected = _real(expected)
        self._off = (_real(actual) - self._expected).abs_()
        self._ordinary: torch.Tensor | None = None
        self.nonfinite = 0  # elements that are NaN or infinite on one side only
        if self.is_discrete:
            self._off = (actual != expected).flatten() * self._off.clamp_(min=1)  # float64 cannot hold every int64
        else:
            info = torch.finfo(actual.dtype)
            self._floor = info.tiny * (info.eps if info.tiny > 1e-30 else 1)  # wide exponents may flush to zero
            if not (math.isfinite(_norm(self._off)) and _norm(self._expected) < _MASK):
                self._set_extremes_aside(_real(actual), info.max)
        self._size = _norm(self._without_masks(self._expected))
        self._moves: torch.Tensor | None = None  # of each element, the furthest so far
        self._distances: list[float] = []  # of each perturbed run
        self._distance = _norm(self._without_masks(self._off))
        self.error = math.inf if self.nonfinite else self._relative(self._distance)

    def _set_extremes_aside(self, actual: torch.Tensor, largest: float) -> None:
        expected = self._expected
        overflowed = actual.isinf() & (actual.sign() * expected >= largest * (1 - self._unit))
        undefined = (actual.isnan() & ~(expected.abs() <= largest)) | (expected.isnan() & ~actual.isfinite())
        special = ~(actual.isfinite() & expected.isfinite())
        self.nonfinite = int((special & ~overflowed & ~undefined).sum())
        self._off.masked_fill_(special, 0)
        self._expected = expected.masked_fill(special, 0)
        magnitudes = self._expected.abs()
        self._ordinary = ~special & ((magnitudes < _MASK) | ~((magnitudes > 0) & (magnitudes < _MASK)).any())

    def _without_masks(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._ordinary is None else tensor[self._ordinary]

    def _relative(self, distance: float) -> float:
        return distance / self._size if self._size else math.inf if distance else 0.0

    def show(self, result: torch.Tensor) -> None:
        moves = (_real(result) - self._expected).abs_().nan_to_num_(0.0, 0.0)
        self._distances.append(_norm(self._without_masks(moves)))
        self._moves = moves if self._moves is None else torch.maximum(self._moves, moves)

    @property
    def _move(self) -> float:
        return math.hypot(*self._distances) / math.sqrt(len(self._distances) or 1)

    @property
    def sensitivity(self) -> float:
        return self._move / (self._size * self._unit * _TYPICAL) if self._size * self._unit else 0.0

    @property
    def _allowed_distance(self) -> float:
        allowed = _MARGIN * self._unit * _TYPICAL * self._size + _MOVE_MARGIN * self._move
        if self._distance > allowed:  # an error that rests on few elements does not average out
            allowed *= 1 + 1.5 * _norm((self._without_masks(self._off) / self._distance).square_())
        return allowed + self._floor * math.sqrt(len(self._off))

    @property
    def allowed(self) -> float:
        return self._allowed_distance / self._size if self._size and not self.is_discrete else 0.0

    @property
    def is_plain_rounding(self) -> bool:
        """Close enough, whatever the sensitivity."""
        return self._distance <= 4 * self._unit * self._size + self._floor * math.sqrt(len(self._off))

    def outliers(self) -> tuple[int, tuple[int, float] | None]:
        """How many elements are wrong by themselves; and of the worst, its index and how far off it may be."""
        typical = 0.0 if self.is_discrete else self._allowed_distance / _MARGIN / math.sqrt(len(self._off))
        if float(self._off.max()) <= _ELEMENT_MARGIN * typical:
            return 0, None
        bounds = self._expected.abs().mul_(self._unit * _TYPICAL).add_(typical)
        bounds.add_(0 if self._moves is None else self._moves).mul_(_ELEMENT_MARGIN)
        excess = self._off - bounds
        count, index = int((excess > 0).sum()), int(excess.argmax())
        return count, (index, float(bounds[index])) if count else None

    @property
    def is_off_overall(self) -> bool:
        return not self.is_discrete and self._distance > self._allowed_distance

    def fails(self) -> bool:
        return bool(self.nonfinite or self.is_off_overall or self.outliers()[0])
