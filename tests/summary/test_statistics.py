import math

import msgspec
import pytest
import torch

from npu_probe.summary.model import Summary
from tests.summary.support import FLOATS, INTEGERS, PATHS, normal, random_bits, summary_of, with_specials

pytestmark = pytest.mark.parametrize("path", PATHS)

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]


def norm(x):
    scale = x.abs().max().item() if x.any() else 1.0
    return scale * math.sqrt((x / scale).square().sum())


def assert_matches_float64(x, path):
    summary, wide = summary_of(x, path), x.double()
    finite = wide[wide.isfinite()]
    covered = finite[(finite > -60000) & (finite < 2.0**100)] if x.is_floating_point() else finite
    assert (summary.nan_count, summary.inf_count) == (wide.isnan().sum(), wide.isinf().sum())
    assert summary.masked_count == len(finite) - len(covered)
    assert (float(summary.min), float(summary.max)) == (finite.min().item(), finite.max().item())
    assert summary.norm == pytest.approx(norm(finite), rel=1e-6, abs=0)
    assert summary.sketch_norm == pytest.approx(norm(covered), rel=1e-6, abs=0)
    scale = finite.abs().max().item() or 1.0
    scaled = finite / scale
    assert summary.mean / scale == pytest.approx(scaled.mean().item(), rel=0, abs=1e-6 * scaled.abs().mean().item())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [9, 100, 4097, 70001])
def test_floats(dtype, count, path):
    x = (normal(count) + 1).to(dtype)
    assert_matches_float64(x, path)
    assert_matches_float64(x.abs() + 1, path)  # padding with zeros must not become the minimum
    assert_matches_float64(with_specials(x), path)


@pytest.mark.parametrize("dtype", [*FLOATS, *FLOAT8, *INTEGERS, torch.bool])
def test_random_bits(dtype, path):
    assert_matches_float64(random_bits(9001, dtype), path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float(dtype, path):
    for part in torch.arange(2**16).to(torch.int16).view(dtype).split(2048):
        assert_matches_float64(part, path)


@pytest.mark.parametrize("dtype", FLOATS)
def test_near_the_limits(dtype, path):
    info, x = torch.finfo(dtype), normal(5000).double().tanh()
    for scale in (info.max / 128, info.max**0.5, info.max**0.75, info.tiny**0.5, info.tiny**0.75, info.tiny):
        assert_matches_float64((x * scale).to(dtype), path)
    for value in (info.max, info.min, info.tiny / 8):
        assert_matches_float64(torch.full((5000,), value, dtype=dtype), path)


def test_tiny_gradients_beside_a_mask(path):
    x = normal(5000) * 1e-30
    assert_matches_float64(x, path)
    x[::7] = torch.finfo().min
    assert_matches_float64(x, path)


def test_beyond_the_integers_that_float32_counts(path):
    count = 2**24 + 1001
    summary = summary_of(torch.tensor(0.1).expand(count), path)
    assert (summary.mean, summary.norm) == pytest.approx((0.1, 0.1 * count**0.5), rel=1e-6)
    assert summary_of(torch.tensor(torch.nan).expand(count), path).nan_count == count


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_extremes_are_exact(dtype, path):
    info = torch.iinfo(dtype)
    summary = summary_of(torch.tensor([info.max - 1, info.min + 1], dtype=dtype), path)
    assert (summary.min, summary.max) == (info.min + 1, info.max - 1)
    assert msgspec.json.decode(msgspec.json.encode(summary), type=Summary) == summary


@pytest.mark.parametrize(
    "x", [torch.empty(0, 3), torch.empty(0, dtype=torch.int64), torch.tensor([torch.nan, torch.inf])]
)
def test_nothing_finite(x, path):
    summary = summary_of(x, path)
    assert (summary.min, summary.max, summary.mean, summary.norm) == (None, None, None, 0)
    assert summary.sketch == bytes(256)


def test_a_scalar(path):
    summary = summary_of(torch.tensor(-2.5), path)
    assert (summary.min, summary.max, summary.mean, summary.norm) == (-2.5, -2.5, -2.5, 2.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_is_its_real_view(dtype, path):
    x = normal(30, 40, 2).to(dtype).transpose(0, 1)
    assert summary_of(torch.view_as_complex(x), path) == summary_of(x, path)


@pytest.mark.parametrize("name", ["bits8", "bits16", "bits4x2", "float4_e2m1fn_x2", "int4", "uint1"])
def test_dtypes_without_arithmetic_get_a_fingerprint(name, path):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    data = random_bits(600, torch.int16 if name == "bits16" else torch.uint8).view(20, 30).t()
    expected = Summary(fingerprint=summary_of(data).fingerprint, reason=f"{name} has no arithmetic")
    assert summary_of(data.view(getattr(torch, name)), path) == expected
