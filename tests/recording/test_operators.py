"""What an operator's record holds, and where it belongs."""

import inspect
import math
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_probe
from npu_probe.recording.shims import internals
from tests.cases.workloads import Fn, mlp, train
from tests.support import find, only


@torch.library.custom_op("probe_test::scaled", mutates_args=())
def scaled(x: torch.Tensor, *, factor: float) -> torch.Tensor:
    return x * factor


def here(lines_below=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + lines_below}"


def test_custom_operator_needs_no_list(record):
    x = torch.ones(4)
    call = only(record(None, lambda: scaled(x, factor=3.0)), "probe_test")
    assert (call.op, call.kind, call.phase) == ("probe_test.scaled.default", "op", "forward")
    assert call.arguments == {"factor": 3.0}
    assert (call.inputs[0].path, call.inputs[0].norm, call.outputs[0].norm) == ("x", 2.0, 6.0)
    assert call.source == here(-4)
    assert "scaled(x, factor=3.0)" in call.code


def test_scalar_arguments_survive_json(record):
    x, mask = torch.ones(2), torch.tensor([True, False])
    dump = record(None, lambda: (x.masked_fill(mask, -math.inf), x + math.nan, x * (1 + 2j), x.sum().item()))
    assert only(dump, "masked_fill").arguments == {"value": -math.inf}
    assert math.isnan(only(dump, "add").arguments["other"])
    assert only(dump, "mul").arguments == {"other": [1.0, 2.0]}
    assert only(dump, "_local_scalar_dense").returned == {"output": 2.0}


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_backward_operators_belong_to_their_forward_call(level, record):
    model = nn.Sequential(Fn(lambda _, x: x.sin()), nn.Linear(16, 4))
    line = here(-1)
    dump = record(model, lambda: train(model), level=level)
    cosine = only(dump, "cos")
    assert (cosine.phase, cosine.module, cosine.source, cosine.forward.op) == (
        "backward",
        "0",
        line,
        "aten.sin.default",
    )
    assert {call.module for call in find(dump, "aten.mm", phase="backward")} == {"1"}
    assert {call.module for call in find(dump, node="torch::autograd::AccumulateGrad")} == {"1", ""}


def test_backward_of_custom_function_and_of_write_to_view(record):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: torch.neg(grad) * -2)

    def write_to_view(_, x):
        y = x.clone()
        y[:, :4].tanh_()
        return y

    model = nn.Sequential(Fn(lambda _, x: Double.apply(x)), Fn(write_to_view), nn.Linear(16, 2))
    dump = record(model, lambda: train(model))
    assert only(dump, "neg").module == "0"
    slope = only(dump, "tanh_backward")
    assert (slope.module, slope.code) == ("1", "y[:, :4].tanh_()")


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_marked(reentrant, record):
    model = Fn(lambda s, x: checkpoint(s.net, x, use_reentrant=reentrant), net=mlp())
    dump = record(model, lambda: train(model))
    for op in ("aten.addmm", "Linear"):
        assert [call.recomputed for call in find(dump, op, module="net.0", phase="forward")] == [False, True]
    backward = find(dump, "aten.mm", phase="backward")
    assert {call.module for call in backward} == {"net.0", "net.3"}
    assert not any(call.recomputed for call in backward)
    assert {call.root for call in find(dump, kind="module")} == {0}


def test_double_backward_is_not_recomputation(record):
    x = torch.randn(3, requires_grad=True)
    dump = record(None, lambda: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].sum().backward())
    assert only(dump, "cos").phase == "backward"
    assert not find(dump, recomputed=True)


def test_optimizer_phase_and_its_writes(record):
    model = nn.Linear(16, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=True)
    dump = record(model, lambda: (train(model), optimizer.step()))
    update = only(dump, "_foreach_add_", phase="optimizer")
    assert [(value.name, value.role, value.written) for value in update.outputs] == [
        ("weight", "parameter", True),
        ("bias", "parameter", True),
    ]
    assert update.outputs[0].norm == pytest.approx(model.weight.norm().item())


def test_other_thread_is_recorded_with_its_backward(record):
    model, stack_sizes = mlp(), []

    def work():
        train(model)
        stack_sizes.append(torch._C._len_torch_dispatch_stack())

    thread = threading.Thread(target=work)
    dump = record(model, lambda: (thread.start(), thread.join()))
    assert {call.module for call in find(dump, "aten.mm", phase="backward")} == {"0", "3"}
    assert {call.thread for call in dump.records()} == {1}
    assert stack_sizes == [0]


def test_names_are_unique_and_ids_link_up(record):
    model = Fn(lambda s, x: s.fc(s.fc(x)), fc=nn.Linear(16, 16))
    records = list(record(model, lambda: (train(model), train(model))).records())
    assert len({call.name for call in records}) == len(records)
    second = [call for call in records if call.op == "aten.addmm.default"][1]
    assert (second.call, second.root, second.parent.op, second.parent.parent.module) == (1, 0, "Linear", "")
    assert second.inputs[1].producer == "fc:aten.addmm.default:forward"


def test_thread_that_ends_takes_its_mode_with_it(tmp_path, monkeypatch):
    changes, set_mode = [], internals.set_mode
    monkeypatch.setattr(internals, "set_mode", lambda mode, on: (changes.append(on), set_mode(mode, on))[1])
    monkeypatch.setattr(npu_probe.Probe, "watches_all_threads", True)  # as under NPU_PROBE
    with npu_probe.capture(tmp_path):
        changes.clear()
        thread = threading.Thread(target=lambda: nn.ReLU()(torch.ones(1)))
        thread.start()
        thread.join()
        assert changes == [True, False]


def test_lists_that_differ_only_beyond_what_a_record_shows_are_not_equal(record):
    def split(*last):
        return record(None, lambda: torch.split_with_sizes_copy(torch.ones(73), [1] * 70 + [*last]), level="L1")

    first, second = (only(split(*last), "split").arguments["split_sizes"] for last in ((1, 2), (2, 1)))
    assert first[:64] == second[:64] and first != second
