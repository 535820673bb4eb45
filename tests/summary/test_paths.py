"""The C kernel, in each instruction sets, against torch operators, on every layout."""

import os
import random
import subprocess
import sys

import pytest
import torch

from npu_probe.recording.values.memory import geometry_of
from npu_probe.summary import native
from npu_probe.summary.measure import summarize
from npu_probe.summary.transfer import snapshot
from tests.summary.support import (
    FLOATS,
    INTEGERS,
    assert_agree,
    needs_kernel,
    normal,
    random_bits,
    small_chunks,
    summary_of,
    taking,
    with_specials,
)

DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]


def random_view(dtype, rng):
    """Sliced, stepped, permuted and broadcast at random."""
    shape = [rng.choice([1, 2, 3, 8, 16, 33, 64, 256]) for _ in range(rng.randrange(6))]
    while torch.Size(shape).numel() > 150_000:
        shape.pop()
    count = torch.Size(shape).numel()
    x = random_bits(count + 1, dtype, rng.randrange(1000))
    if dtype in FLOATS and rng.random() < 0.7:
        x = rng.choice([with_specials, torch.clone])(normal(count + 1, seed=count).to(dtype))
    x = x[1:].view(shape)
    if rng.random() < 0.5:
        x = x[tuple(slice(rng.randrange(min(size, 2)), None, rng.choice([1, 1, 2])) for size in shape)]
    x = x.permute(rng.sample(range(x.dim()), x.dim()))
    if rng.random() < 0.2:
        x = x.expand(3, *x.shape).movedim(0, rng.randrange(x.dim() + 1))
    return x


def row_major_bytes(x):
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]).numpy().tobytes()


@needs_kernel
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_paths_agree_on_any_layout(dtype):
    rng = random.Random(str(dtype))
    for _ in range(40):
        x = random_view(dtype, rng)
        expected = summary_of(x.contiguous())
        assert summary_of(x) == expected
        assert native.fingerprint_memory(x.untyped_storage(), *geometry_of(x)) == expected.fingerprint
        with small_chunks():
            for path in ("avx2", "portable", "operators"):
                assert_agree(summary_of(x, path), expected, x.numel())


@needs_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_all_paths_agree_at_every_edge(dtype):
    for count in [*range(1, 70), *(edge + step for edge in (1024, 4096, 65536, 131072) for step in (-1, 0, 1))]:
        x = random_bits(count, dtype, count)
        for path in ("avx2", "portable", "operators"):
            assert_agree(summary_of(x, path), summary_of(x), count)


@needs_kernel
@pytest.mark.parametrize("shape", [(70_000, 3), (3, 70_000), (300_000, 16), (1024, 1030)])
def test_long_transposed_tensors(shape):
    x = normal(*shape).t()
    with small_chunks():
        assert_agree(summary_of(x, "operators"), summary_of(x), x.numel())


@pytest.mark.parametrize("path", ["native", "operators"])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float8_e5m2, torch.bits16])
def test_a_snapshot_owns_the_bytes_in_row_major_order(dtype, path):
    rng = random.Random(str(dtype))
    for x in [torch.empty(0, 2, dtype=dtype), *(random_view(dtype, rng) for _ in range(20))]:
        expected = row_major_bytes(x)
        with taking(path):
            copy = snapshot(x)
        x.untyped_storage().fill_(1)
        assert (copy.nbytes, copy.wait().shape, copy.wait().tobytes()) == (len(expected), (len(expected),), expected)


@needs_kernel
def test_the_kernel_refuses_what_it_cannot_read():
    x = torch.zeros(4)
    storage = x.untyped_storage()
    assert native.summarize_memory(x.to(torch.float8_e5m2)) is None
    assert native.fingerprint_memory(storage, 0, (1,) * 65, (1,) * 65, x.dtype) is None
    assert native.fingerprint_memory(storage, 2**62, (0, 2**62), (2**62, 2**62), x.dtype) is not None
    for geometry, error in [
        ((0, (-4,), (1,)), ValueError),
        ((3, (4,), (-1,)), ValueError),
        ((0, (2, 2), (1,)), TypeError),
        ((1, (4,), (1,)), BufferError),
        ((4, (), ()), BufferError),
        ((0, (5,), (2**62,)), BufferError),  # it wraps round to 0
        ((0, (2**32, 2**32), (0, 0)), OverflowError),
    ]:
        with pytest.raises(error):
            native.fingerprint_memory(storage, *geometry, x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float8_e5m2])
@pytest.mark.parametrize("path", ["native", "operators"])
def test_no_path_reads_a_freed_storage(path, dtype, monkeypatch):
    monkeypatch.setattr(native, "AVAILABLE", native.AVAILABLE and path == "native")
    view = torch.zeros(1 << 16).to(dtype)[4096:]
    view.untyped_storage().resize_(0)
    for read in (summarize, snapshot):
        with pytest.raises(BufferError):
            read(view)


def test_the_environment_switches_the_kernel_off():
    code = "from npu_probe.summary import native; assert not native.AVAILABLE and native.INSTRUCTION_SET is None"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "NPU_PROBE_NATIVE": "0"}, check=True)


def test_reading_summaries_needs_no_torch():
    code = "import sys, npu_probe.summary.model; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
