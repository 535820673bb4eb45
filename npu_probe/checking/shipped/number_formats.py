"""The narrow number formats of torch_npu's quantisers: their codes in a schema, their grids and their packing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_probe.checking.latitude import Latitude

# An `int` argument names a dtype by torch's ScalarType, or from 256 up by CANN's aclDataType.
_CODES = {
    **{"uint8": (0, 260), "int8": (1, 258), "int16": (2, 262), "int32": (3, 259), "int64": (4, 265)},
    **{"float16": (5, 257), "float32": (6, 256), "float64": (7, 267), "bool": (11, 268), "bfloat16": (15, 283)},
    **{"float8_e5m2": (23, 291), "float8_e4m3fn": (24, 292), "float8_e8m0fnu": (44, 293), "hifloat8": (290,)},
    **{"quint4x2": (16,), "float4_e2m1": (45, 296), "float4_e1m2": (297,)},
}
_NAMES = {code: name for name, codes in _CODES.items() for code in codes}
E8M0_BIAS = 127  # a microscaling byte `b` stands for 2 ** (b - 127), and 255 for NaN

ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "rint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "floor": torch.floor,
}


def type_name(code: int | torch.dtype) -> str:
    if isinstance(code, torch.dtype):
        return str(code).removeprefix("torch.")
    return _NAMES.get(code, f"number {code}")


@dataclass(frozen=True)
class Format:
    """A grid of numbers, and how a tensor holds them. Integers are floats whose subnormal range never ends."""

    dtype: torch.dtype
    largest: float
    finest_step: float
    mantissa_bits: int
    packs: int = 1  # how many 4-bit numbers share an element. The first has the lowest bits

    def rounded(self, exact: Tensor, mode: str = "rint") -> Tensor:
        """The values on the grid, saturated at its ends."""
        step = torch.exp2(floor_log2(exact) - self.mantissa_bits).clamp(min=self.finest_step)
        lowest = -self.largest - (self.finest_step == 1)
        return (ROUNDINGS[mode](exact / step) * step).clamp(lowest, self.largest)

    def encode(self, values: Tensor) -> Tensor:
        if self.packs == 1:
            return values.to(self.dtype)
        table = self._nibbles()
        if self.finest_step == 1:
            codes = values.long() & 15
        else:
            codes = torch.bucketize(values.abs().contiguous(), table[:8]) + 8 * values.signbit()
        shifted = codes.reshape(*codes.shape[:-1], -1, self.packs) << 4 * torch.arange(self.packs)
        return shifted.sum(-1).to(self.dtype)

    def decode(self, stored: Tensor) -> Tensor:
        if self.packs == 1:
            return stored.double()
        return self._nibbles()[(stored.long()[..., None] >> 4 * torch.arange(self.packs)) & 15].flatten(-2)

    def _nibbles(self) -> Tensor:
        """The number that each of the 16 codes stands for: two's complement, or a sign bit and a magnitude."""
        if self.finest_step == 1:
            return (torch.arange(16.0, dtype=torch.float64) + 8) % 16 - 8
        steps = torch.arange(0, self.largest + self.finest_step, self.finest_step, dtype=torch.float64)
        magnitudes: Tensor = self.rounded(steps).unique()
        return torch.cat([magnitudes, -magnitudes])


FORMATS = {
    "int8": Format(torch.int8, 127, 1, 64),
    "quint4x2": Format(torch.int32, 7, 1, 64, packs=8),
    "float8_e4m3fn": Format(torch.float8_e4m3fn, 448, 2**-9, 3),
    "float8_e5m2": Format(torch.float8_e5m2, 57344, 2**-16, 2),
    "float4_e2m1": Format(torch.uint8, 6, 0.5, 1, packs=2),
    "float4_e1m2": Format(torch.uint8, 1.75, 0.25, 2, packs=2),
}


def floor_log2(values: Tensor) -> Tensor:
    """The exponent of each magnitude, without the rounding of a logarithm. That of zero is minus infinity."""
    return (torch.frexp(values).exponent - 1).double().where(values != 0, -math.inf)


def quantised(
    exact: Tensor, target: Format, slack: Tensor | float, mode: str = "rint", undefined: Tensor | None = None
) -> Latitude:
    """A quantiser's result. An element is right if some number within `slack` of the exact one rounds to it.

    So only an element that lies on a tie may go either way, and an error of one step in any other is found.
    """
    low, value, high = (target.rounded(each, mode) for each in (exact - slack, exact, exact + slack))
    stored = target.encode(value)

    def nearest(recorded: Tensor) -> Tensor:
        if recorded.shape != stored.shape or (target.packs > 1 and recorded.dtype != stored.dtype):
            return stored
        theirs = target.decode(recorded)
        return target.encode(theirs.where((low <= theirs) & (theirs <= high), value))

    return Latitude(nearest, "exact", undefined, (low != high).unflatten(-1, (-1, target.packs)).any(-1))
