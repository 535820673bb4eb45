"""A quick, seeded part of benchmarks/replay.py, and the cases at the edges of the tolerance."""

import math

import pytest
import torch

from npu_probe.checking.calls import OperatorCall
from npu_probe.checking.judging import judge
from tests.checking import sweep

# Each program in one dtype, and each dtype in several programs.
CASES = [(program, sweep.DTYPES[-number % 3]) for number, program in enumerate(sweep.PROGRAMS, 1)]

needs_grouped_mm = pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="it needs a newer torch")


@pytest.mark.parametrize(("program", "dtype"), CASES, ids=str)
@pytest.mark.slow
def test_every_planted_fault_fails_and_every_healthy_call_passes(program, dtype, tmp_path):
    outcomes = list(sweep.sweep(program, dtype, 32, tmp_path))
    assert len(outcomes) > 20
    wrong = [(op, fault, path) for op, fault, path, got in outcomes if got.state != ("failed" if fault else "passed")]
    assert wrong == []


@pytest.mark.parametrize(
    ("name", "dtype", "task"),
    [
        ("llama", torch.bfloat16, "tensor"),
        ("bert", torch.float32, "tensor"),
        ("resnet", torch.float16, "check"),
        pytest.param("mixtral", torch.bfloat16, "check", marks=needs_grouped_mm),
    ],
    ids=str,
)
def test_a_healthy_training_step_passes(name, dtype, task, tmp_path, replay):
    report = replay(sweep.record_training(name, dtype, tmp_path, task))
    assert (report["culprits"], report["gaps"]) == ([], [])
    assert report["coverage"]["checked"] > 150


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_with_a_loss_scaler_passes(fused, record, replay):
    model, scaler = torch.nn.Linear(8, 8), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def train():  # the first steps overflow
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8)).float().mean() * 16
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    report = replay(record(model, train, task="tensor"))
    assert (report["culprits"], report["gaps"]) == ([], [])


@pytest.mark.parametrize(("left", "right"), [((16, 8), (2, 8, 8)), ((8, 16), (16, 8)), ((2, 8, 8), (8, 16))])
@needs_grouped_mm
def test_grouped_products_have_a_reference(left, right):
    inputs = {"self": torch.randn(left), "mat2": torch.randn(right), "offs": torch.tensor([4, 16], dtype=torch.int32)}
    result = torch.ops.aten._grouped_mm(*inputs.values())
    assert judged("_grouped_mm.default", result, **inputs)[0] == "passed"
    assert judged("_grouped_mm.default", sweep.shifted(result, -1), **inputs) == ("failed", "elements")


def judged(op, result, arguments=None, /, **inputs):
    strides = {path: each.stride() for path, each in inputs.items()}
    outputs = result if isinstance(result, dict) else {"output": result}
    outcome = judge(OperatorCall(f"aten.{op}", inputs, arguments or {}, strides, outputs, "cpu"), {})[0]
    return outcome.state, outcome.cause


def test_a_sum_that_cancels_passes_only_as_close_as_float32_accumulates():
    half = torch.randn(512).bfloat16()
    x = torch.cat([half, -half, torch.tensor([0.02]).bfloat16()])
    assert judged("sum.default", x.flip(0).float().sum().bfloat16(), self=x)[0] == "passed"
    assert judged("sum.default", x.new_zeros(()), self=x) == ("unchecked", "ill_conditioned")


def test_a_mask_excuses_no_error_beside_it():
    x, mask = torch.randn(32, 32).half(), torch.full((32, 32), -6e4).half().triu(1)
    assert judged("add.Tensor", x + mask, self=x, other=mask)[0] == "passed"
    assert judged("add.Tensor", x * 1.02 + mask, self=x, other=mask)[0] == "failed"


def test_a_large_row_excuses_no_error_in_another():
    x = torch.randn(32, 32).bfloat16()
    x[0] *= 1000
    wrong = x * 2
    wrong[-1, -1] += 1
    assert judged("mul.Tensor", wrong, {"other": 2}, self=x) == ("failed", "elements")


@pytest.mark.parametrize(("result", "state"), [(math.inf, "passed"), (-math.inf, "failed"), (math.nan, "failed")])
def test_only_the_right_infinity_stands_for_an_overflow(result, state):
    x = torch.tensor([0.0, 20.0]).half()
    assert judged("exp.default", torch.tensor([1, result]).half(), self=x)[0] == state


@pytest.mark.parametrize(("indices", "state"), [([1, 2], "passed"), ([2, 1], "passed"), ([1, 1], "failed")])
def test_tied_elements_may_come_in_any_order_but_once(indices, state):
    x = torch.tensor([0.0, 5.0, 5.0])
    results = {"output.0": x[1:], "output.1": torch.tensor(indices)}
    assert judged("topk.default", results, {"k": 2}, self=x)[0] == state


def test_a_backend_may_round_as_often_as_the_cpu_in_another_order():
    gradient, ids = torch.randn(4096, 64).bfloat16(), (torch.rand(4096) ** 4 * 200).long()
    result = torch.ops.aten.embedding_dense_backward(gradient.flip(0), ids.flip(0), 200, -1, False)
    arguments = {"num_weights": 200, "padding_idx": -1, "scale_grad_by_freq": False}
    op, inputs = "embedding_dense_backward.default", {"grad_output": gradient, "indices": ids}
    assert judged(op, result, arguments, **inputs) == ("passed", "as_on_cpu")
    assert judged(op, sweep.shifted(result, -1), arguments, **inputs) == ("failed", "elements")
