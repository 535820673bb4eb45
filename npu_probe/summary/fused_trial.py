"""The tensors on which the Triton kernel is tried before it is trusted, and the host's answers for them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from npu_probe.summary import layout, operators, rows, streams
from npu_probe.summary.layout import Box
from npu_probe.summary.model import SKETCH_FLOOR, Summary, sketch_distance

_EXACT = ("fingerprint", "left_out", "nan_count", "inf_count", "masked_count", "min", "max")
_TOLERANCE = 2e-6


class Case(NamedTuple):
    """A permuted view of a whole CPU tensor, and what is asked of it."""

    name: str
    tensor: torch.Tensor
    box: Box | None = None
    rows: bool = False

    def on(self, device: torch.device) -> torch.Tensor:
        """The same view on a device, by one copy that does not wait."""
        flat = layout.as_bytes(self.tensor.as_strided((self.tensor.numel(),), (1,)))
        flat = flat.pin_memory() if device.type != "cpu" and streams.can_pin() else flat
        return (
            flat.to(device, non_blocking=True)
            .view(self.tensor.dtype)
            .as_strided(self.tensor.shape, self.tensor.stride())
        )

    def fault(self, found: Summary, sketches: NDArray[np.float32] | None) -> str | None:
        """The first of the kernel's results that is wrong, in words."""
        reduction = operators.reduce(self.tensor, self.box)
        expected = reduction.finish(reduction.data)
        assert expected.norm is not None and expected.sketch_norm is not None
        margins = dict.fromkeys(_EXACT, 0.0) | {
            "norm": _TOLERANCE * expected.norm,
            "sketch_norm": _TOLERANCE * expected.sketch_norm,
            "mean": _TOLERANCE * expected.norm / math.sqrt(self.tensor.numel()),
        }
        for field, margin in margins.items():
            a, b = getattr(found, field), getattr(expected, field)
            if a != b and not (margin and a is not None and abs(a - b) <= margin):
                return f"{field} {a} instead of {b}"
        distance = sketch_distance(found, expected)
        if distance is None or not distance <= SKETCH_FLOOR * expected.sketch_norm:
            return "a wrong sketch"
        if sketches is not None:
            right = rows.sketch_array(self.tensor.float().numpy())
            if not np.all(np.abs(sketches - right) <= _TOLERANCE * right[..., rows.NORM, None]):
                return "wrong row sketches"
        return None


def cases() -> list[Case]:
    """Between them they take every branch of the kernel. No random state of the user's is touched."""
    generator = np.random.default_rng(0)

    def floats(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        x = generator.standard_normal(shape, np.float32)
        x.reshape(-1)[-1000::200] = np.nan, np.inf, -np.inf, -65000, -59000  # the first tiles stay plain
        return torch.from_numpy(x).to(dtype)

    integers = torch.from_numpy(generator.integers(-(2**62), 2**62, 2500))
    return [
        Case("a contiguous bfloat16 tensor", floats(torch.bfloat16, 70_001)),
        Case("the rows of a strided float32 tensor", floats(torch.float32, 1, 3, 2, 1104).transpose(1, 2), rows=True),
        Case(
            "a transposed float16 shard", floats(torch.float16, 90, 3, 7).permute(2, 1, 0), Box((2**33, 333, 1), 65_500)
        ),
        Case("an int64 tensor", integers),
        Case("a bool tensor", integers > 0),
    ]
