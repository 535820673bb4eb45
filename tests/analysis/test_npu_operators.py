"""What the judge knows of the operators that only an NPU runs, under their real schemas."""

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.analysis.judge.conditioning import Operand, expected_error
from npu_probe.checking.operators import computes_nothing
from npu_probe.numerics.operators import casts, only_moves
from npu_probe.storage import format as fmt
from tests.checking.npu_kernels import dynamic_quant, installed
from tests.support import only


def operand(tensor):
    return Operand(tuple(tensor.shape), float(tensor.norm()), float(tensor.abs().max()), 2**-8 * 0.43)


@pytest.mark.parametrize("which", [0, 1])
def test_the_error_of_a_matmul_gradient_that_cancels_is_foreseen(which):
    torch.manual_seed(0)
    x, weight, grad = torch.randn(2, 48, 8), torch.randn(8, 64), torch.randn(2, 48, 64)
    rows, flat = x.flatten(0, 1), grad.view(96, 64)
    flat -= 0.999 * (rows @ rows.pinverse() @ flat if which else flat @ weight.pinverse() @ weight)

    def gradient(grad, x, weight):
        return x.flatten(0, 1).T @ grad.flatten(0, 1) if which else grad @ weight.T

    exact, rounded = gradient(grad, x, weight), gradient(*(each.bfloat16().float() for each in (grad, x, weight)))
    foreseen = expected_error("aten.matmul_backward.default", list(map(operand, (grad, x, weight))), operand(exact))
    assert foreseen == pytest.approx(float((rounded - exact).norm()), rel=0.5)


@pytest.mark.parametrize("name", ["npu_dtype_cast_backward", "_npu_dtype_cast_backward"])
def test_the_backward_of_a_cast_is_a_cast(name):
    assert casts(f"npu.{name}.default") and only_moves(f"npu.{name}.default")


@pytest.mark.slow
def test_what_empty_with_format_leaves_in_memory_is_no_result(record):
    def allocate(leftover):
        with installed("npu.empty_with_format.default", lambda size, **_: torch.full(size, leftover)) as op:
            return record(None, lambda: op([4, 4], device="cpu").fill_(1), task="tensor")

    runs = allocate(1.0), allocate(torch.nan)
    allocation = only(runs[0], "empty_with_format")
    assert allocation.outputs[0].status == fmt.UNINITIALISED and computes_nothing(allocation.op)
    assert npu_probe.compare(*runs).verdict == "identical"


class Attention(nn.Module):
    def forward(self, x, keep_prob):
        return torch.ops.npu.npu_fusion_attention(x, x, x, 2, "BNSD", keep_prob=keep_prob)[0]


@pytest.mark.slow
@pytest.mark.parametrize("keep_prob", [0.5, 1.0])
def test_keep_prob_says_whether_attention_drew_random_numbers(keep_prob, record):
    model, x = Attention(), torch.randn(1, 2, 16, 8)

    def kernel(query, **_):
        return query * (torch.rand_like(query) < 0.5), *(torch.zeros(0) for _ in range(3)), 0, 0, 0

    with installed("npu.npu_fusion_attention.default", kernel):
        runs = [record(model, lambda: model(x, keep_prob), task="tensor") for _ in range(2)]
    assert (npu_probe.compare(*runs).culprits[0].cause == "random") == (keep_prob < 1)


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 127, (64, 32), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(32) / 100)

    def forward(self, x):
        y, scale = torch.ops.npu.npu_dynamic_quant(x)
        return torch.ops.npu.npu_quant_matmul(y, self.weight, self.scale, pertoken_scale=scale, output_dtype=15)


@pytest.mark.slow
def test_a_quantiser_may_flip_a_step_but_its_scale_must_be_right(record):
    def run(dtype, factor=1.0):
        def kernel(**arguments):
            y, scale = dynamic_quant(**arguments)
            return y, scale * factor

        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 64).to(dtype), nn.GELU(), Quantised()), torch.randn(32, 64).to(dtype)
        with installed("npu.npu_dynamic_quant.default", kernel), installed("npu.npu_quant_matmul.default"):
            return record(model, torch.no_grad()(lambda: model(x)), task="tensor")

    reference = run(torch.float32)
    assert npu_probe.compare(run(torch.bfloat16), reference).verdict == "rounding"
    (culprit,) = npu_probe.compare(run(torch.bfloat16, 1.1), reference).culprits
    assert (culprit.op, culprit.cause) == ("npu.npu_dynamic_quant.default", "scale")
