"""The ways to a summary, and what it means for two summaries to agree."""

import contextlib
import functools
from collections.abc import Iterator

import pytest
import torch

from npu_probe.summary import measure, native, operators
from npu_probe.summary.measure import Placement, summarize
from npu_probe.summary.model import SKETCH_FLOOR, Summary, sketch_distance
from tests.summary import interpreter

needs_kernel = pytest.mark.skipif(not native.AVAILABLE, reason="the C kernel is not built, or switched off")

PATHS = [*(pytest.param(path, marks=needs_kernel) for path in ("native", "avx2", "portable")), "operators"]
PATHS += interpreter.TUNINGS if interpreter.IS_ON else []
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


@contextlib.contextmanager
def taking(path: str) -> Iterator[None]:
    """Sends CPU tensors down one path."""
    with contextlib.ExitStack() as stack:
        if path == "operators":
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(native, "AVAILABLE", False)
        elif path in interpreter.TUNINGS:
            stack.enter_context(interpreter.interpreting(interpreter.TUNINGS[path]))
        elif path != "native":
            native._kernel.select(path)
            stack.callback(native._kernel.select, native.INSTRUCTION_SET)
        yield


@contextlib.contextmanager
def small_chunks() -> Iterator[None]:
    """Makes a tensor of modest size span several chunks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "CPU_CHUNK", operators.PAGE)
        yield


def fused_summary(tensor: torch.Tensor, placement: Placement | None = None) -> Summary:
    """By the Triton kernel, on any device."""
    located = (measure._real(tensor), None) if placement is None else measure._locate(tensor, placement)
    launch, data = interpreter.launched(*located)
    return launch.finish(data)


def summary_of(tensor: torch.Tensor, path: str = "native", placement: Placement | None = None) -> Summary:
    with taking(path):
        summary = (fused_summary if path in interpreter.TUNINGS else summarize)(tensor, placement)
    assert isinstance(summary, Summary)
    return summary


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def normal(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=seeded(seed))


def random_bits(count: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """For floats, these include NaN, masks and subnormal numbers."""
    top = 2 if dtype is torch.bool else 256
    return torch.randint(top, (count * dtype.itemsize,), dtype=torch.uint8, generator=seeded(seed)).view(dtype)


def with_specials(x: torch.Tensor) -> torch.Tensor:
    """A copy with a few masks, infinities and NaNs."""
    x = x.clone(memory_format=torch.contiguous_format)
    specials = torch.tensor([torch.nan, torch.inf, -torch.inf, -65504, -1e9, -60000, -59000]).to(x.dtype)
    x.view(-1)[torch.randint(x.numel(), (len(specials),), generator=seeded(1))[: x.numel()]] = specials[: x.numel()]
    return x


def assert_agree(a: Summary, b: Summary, count: int) -> None:
    for field in ("fingerprint", "left_out", "nan_count", "inf_count", "masked_count", "min", "max", "reason"):
        assert getattr(a, field) == getattr(b, field), (field, a, b)
    close = functools.partial(pytest.approx, rel=2e-6, abs=0)
    assert a.norm == close(b.norm)
    assert a.sketch_norm == close(b.sketch_norm)
    if b.sketch is not None:
        assert a.mean == (None if b.mean is None else close(b.mean, abs=1e-6 * b.norm / count**0.5))
        assert sketch_distance(a, b) <= SKETCH_FLOOR * b.sketch_norm
