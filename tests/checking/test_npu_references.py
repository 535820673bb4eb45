"""The shipped references: their signatures against the real wheel, their results against torch's own functions."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from npu_probe.checking.calls import OperatorCall
from npu_probe.checking.judging import judge
from npu_probe.checking.shipped import attention as npu
from tests.vendor import unpacked


@pytest.mark.slow
def test_signatures_are_those_of_the_wheel():
    library = (unpacked("torch_npu==2.13.0") / "torch_npu/lib/libtorch_npu.so").read_bytes()
    for reference in npu.SHIPPED.values():
        text = re.search(rb"(%b\(Tensor [^\0]*\) -> [^\0]*)\0" % reference.__name__.encode(), library)[1]
        schema = torch._C.parse_schema(text.decode())
        theirs = [
            (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty) for a in schema.arguments
        ]
        assert [(each.name, each.default) for each in inspect.signature(reference).parameters.values()] == theirs


def test_norm_gate_and_rotation():
    x, gamma, angle = torch.randn(2, 3, 4, 8), torch.randn(4, 8), torch.randn(4, 4)
    assert_close(npu.npu_rms_norm(x, gamma, 0.1)[0], F.rms_norm(x, (4, 8), gamma, 0.1))
    assert_close(npu.npu_swiglu(x, 2), F.silu(x[:, :, :2]) * x[:, :, 2:])
    turn = torch.polar(torch.ones(4, 4), angle)
    halves, both = torch.complex(*x.chunk(2, -1)) * turn, angle.repeat(1, 2)
    assert_close(npu.npu_rotary_mul(x, both.cos(), both.sin()), torch.cat([halves.real, halves.imag], -1))
    pairs, both = torch.view_as_complex(x.unflatten(-1, (4, 2))) * turn, angle.repeat_interleave(2, -1)
    assert_close(npu.npu_rotary_mul(x, both.cos(), both.sin(), "interleave"), torch.view_as_real(pairs).flatten(-2))


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", range(5))
def test_attention(layout, mode):
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    seen = torch.ones(3, 5, dtype=torch.bool).tril([1, 1, 0, 2, 2][mode]).triu(1 if mode == 4 else -9)
    mask = ~seen if mode < 2 else torch.ones(16, 16, dtype=torch.bool).triu(1)
    options = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10], "sparse_mode": mode, "scale": 0.3}
    options |= {"pre_tockens": 1, "next_tockens": 0} if mode == 4 else {}
    (result,) = npu.npu_fusion_attention(*map(LAYOUTS[layout], (q, k, v)), 4, layout, atten_mask=mask, **options)
    assert_close(result, LAYOUTS[layout](F.scaled_dot_product_attention(q, k, v, seen, scale=0.3, enable_gqa=True)))


@pytest.mark.parametrize(
    ("more", "state"), [({}, "passed"), ({"scale": 0.5}, "failed"), ({"keep_prob": 0.9}, "unchecked")]
)
def test_they_judge_without_torch_npu(more, state):
    q, k, v = torch.randn(3, 1, 2, 16, 8, dtype=torch.bfloat16)
    inputs = {"query": q, "key": k, "value": v}
    outputs = {"output.0": F.scaled_dot_product_attention(q, k, v, scale=1), "output.1": torch.zeros(1, 2, 16, 8)}
    arguments = {"head_num": 2, "input_layout": "BNSD"} | more
    call = OperatorCall(
        "npu.npu_fusion_attention.default", inputs, arguments, dict.fromkeys(inputs, q.stride()), outputs, "npu:0"
    )
    assert judge(call, {})[0].state == state
