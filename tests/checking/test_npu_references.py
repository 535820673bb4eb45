"""The shipped references: their signatures against the real wheel, their results against torch's own functions."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from npu_probe.checking.calls import OperatorCall
from npu_probe.checking.judging import judge
from npu_probe.checking.shipped import SHIPPED, attention, layers
from npu_probe.checking.shipped.number_formats import FORMATS
from tests.checking.npu_kernels import LAYOUTS, attend, schemas


@pytest.mark.slow
@pytest.mark.parametrize("packet", [each for each in SHIPPED if not each.startswith("aten.")])
def test_signatures_are_those_of_the_wheel(packet):
    """A reference may lack only what is absent by default. A dump omits defaults, so they must be the schema's."""
    empty, ours = inspect.Parameter.empty, inspect.signature(SHIPPED[packet]).parameters
    for argument in torch._C.parse_schema(schemas()[f"{packet}.default"]).arguments:
        default = argument.default_value if argument.has_default_value() else empty
        assert default == (ours[argument.name].default if argument.name in ours else None), argument.name


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_eight_bit_floats_round_as_torch_does(dtype):
    target = FORMATS[str(dtype).removeprefix("torch.")]
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    inside = every_half[every_half.abs() <= target.largest]
    assert torch.equal(target.rounded(inside.double()), inside.to(dtype).double())


def test_norm_gate_and_rotation():
    x, gamma, angle = torch.randn(2, 3, 4, 8), torch.randn(4, 8), torch.randn(4, 4)
    assert_close(layers.npu_rms_norm(x, gamma, 0.1)[0], F.rms_norm(x, (4, 8), gamma, 0.1))
    assert_close(layers.npu_swiglu(x, 2), F.silu(x[:, :, :2]) * x[:, :, 2:])
    turn = torch.polar(torch.ones(4, 4), angle)
    halves, both = torch.complex(*x.chunk(2, -1)) * turn, angle.repeat(1, 2)
    assert_close(layers.npu_rotary_mul(x, both.cos(), both.sin()), torch.cat([halves.real, halves.imag], -1))
    pairs, both = torch.view_as_complex(x.unflatten(-1, (4, 2))) * turn, angle.repeat_interleave(2, -1)
    assert_close(layers.npu_rotary_mul(x, both.cos(), both.sin(), "interleave"), torch.view_as_real(pairs).flatten(-2))


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH", "TND"])
@pytest.mark.parametrize("mode", range(5))
def test_attention(layout, mode):
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    seen = torch.ones(3, 5, dtype=torch.bool).tril([1, 1, 0, 2, 2][mode]).triu(1 if mode == 4 else -9)
    mask = ~seen if mode < 2 else torch.ones(16, 16, dtype=torch.bool).triu(1)
    options = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10], "sparse_mode": mode, "scale": 0.3}
    options |= {"pre_tockens": 1, "next_tockens": 0} if mode == 4 else {}
    result, _, _ = attention.npu_fusion_attention(
        *map(LAYOUTS[layout], (q, k, v)), 4, layout, atten_mask=mask, **options
    )
    assert_close(result, LAYOUTS[layout](F.scaled_dot_product_attention(q, k, v, seen, scale=0.3, enable_gqa=True)))


@pytest.mark.parametrize(
    ("more", "state"), [({}, "passed"), ({"scale": 0.5}, "failed"), ({"keep_prob": 0.9}, "unchecked")]
)
def test_they_judge_without_torch_npu(more, state):
    q, k, v = torch.randn(3, 1, 2, 16, 8, dtype=torch.bfloat16)
    inputs = {"query": q, "key": k, "value": v}
    result, largest, logsumexp = attend(q, k, v, torch.ones(16, 16, dtype=torch.bool), 1)
    results = result.bfloat16(), largest.expand_as(q), (logsumexp - largest).exp().expand_as(q)
    outputs = {f"output.{number}": each for number, each in enumerate(results)}
    arguments = {"head_num": 2, "input_layout": "BNSD"} | more
    call = OperatorCall(
        "npu.npu_fusion_attention.default", inputs, arguments, dict.fromkeys(inputs, q.stride()), outputs, "npu:0"
    )
    assert judge(call, {})[0].state == state
