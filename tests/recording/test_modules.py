"""What a module's records hold, and how modules are named."""

import enum

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import npu_probe
from tests.cases.workloads import WORKLOADS, Fn, Out, mlp, train
from tests.support import find, only


def by_path(values):
    return {value.path: value for value in values}


def test_root_record_has_inputs_parameters_buffers_and_attributes(record):
    model, x = nn.BatchNorm1d(3, eps=0.25), torch.randn(5, 3)
    call = only(record(model, lambda: model(input=x), level="L0", task="tensor"))
    assert (call.kind, call.module, call.op) == ("module", "", "BatchNorm1d")
    assert {path: value.role for path, value in by_path(call.inputs).items()} == {
        "input": "activation",
        "weight": "parameter",
        "bias": "parameter",
        "running_mean": "buffer",
        "running_var": "buffer",
        "num_batches_tracked": "buffer",
    }
    assert (call.arguments["eps"], call.arguments["training"]) == (0.25, True)
    assert torch.equal(by_path(call.inputs)["running_mean"].tensor(), torch.zeros(3))


def test_inputs_are_as_before_the_call_and_outputs_as_the_caller_gets_them(record):
    model, x = nn.ReLU(inplace=True), torch.tensor([-3.0, 4.0])
    model.register_forward_hook(lambda module, args, output: output * 10)
    call = only(record(model, lambda: model(x), level="L0"))
    assert (call.inputs[0].norm, call.outputs[0].norm) == (5.0, 40.0)


def test_nested_arguments_and_results(record):
    model = Fn(lambda _, given, flag: {"a": [Out(given["x"][1] * 2)], "n": 7})
    given = {"x": (None, torch.ones(4)), "cache": object()}
    call = only(record(model, lambda: model(given, "on"), level="L0"))
    assert [value.path for value in (*call.inputs, *call.outputs)] == ["0.x.1", "output.a.0.y"]
    assert call.arguments == {"0.x.0": None, "0.cache": "<object>", "1": "on", "training": True}
    assert call.returned == {"output.n": 7}


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_gradients_of_a_branch_are_its_own_share(level, record):
    model, run = WORKLOADS["fan_out"]()
    seen = {}
    handle = model.f.register_full_backward_hook(lambda _, into, out: seen.update(into=into[0], out=out[0]))
    run()
    handle.remove()
    model, run = WORKLOADS["fan_out"]()
    dump = record(model, run, level=level, task="tensor")
    call = only(dump, kind="module", phase="backward", module="f")
    torch.testing.assert_close(call.inputs[0].tensor(), seen["out"])
    torch.testing.assert_close(call.outputs[0].tensor(), seen["into"])
    assert call.source == call.forward.source
    leaf = by_path(only(dump, kind="module", phase="backward", module="f.a").outputs)
    assert torch.equal(leaf["weight"].tensor(), model.f.a.weight.grad)
    assert leaf["bias"].role == "gradient"


def test_root_holds_the_accumulated_gradient_of_each_parameter(record):
    model = Fn(lambda s, x: s.fc(s.fc(x)), fc=nn.Linear(16, 16))
    dump = record(model, lambda: (train(model), train(model)), level="L0", task="tensor")
    assert len(find(dump, module="fc", phase="backward")) == 4
    last = by_path(find(dump, module="", phase="backward")[-1].outputs)
    assert torch.equal(last["fc.weight.grad"].tensor(), model.fc.weight.grad)


def test_gradient_of_a_view_that_the_caller_changes_in_place(record):
    def gradient(inplace):
        torch.manual_seed(0)
        model = mlp(inplace).eval()
        dump = record(model, lambda: train(model, 2, 4, 16), level="L0", task="tensor")
        return only(dump, module="0", phase="backward").inputs[0].tensor()

    assert torch.equal(gradient(inplace=True), gradient(inplace=False))


def test_wrappers_are_left_out_of_paths(record):
    inner = nn.Sequential(checkpoint_wrapper(nn.Sequential(nn.Linear(16, 4))))
    model = nn.DataParallel(inner)
    dump = record(model, lambda: model(torch.ones(1, 16)), level="L0")
    assert [(call.module, call.op) for call in dump.records()] == [
        ("0.0", "Linear"),
        ("0", "Sequential"),
        ("", "Sequential"),
    ]


def test_roots_after_the_first_are_named_by_class_and_ordinal(record):
    first, second, third = nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh()), nn.Sequential()
    expected = ["0", "", "Sequential#1.0", "Sequential#1", "Sequential#2"]
    for models in (None, [first, second, third]):
        dump = record(models, lambda: third(second(first(torch.ones(1)))), level="L0")
        assert [call.module for call in dump.records()] == expected


def test_module_made_during_forward_and_module_outside_the_model(record):
    model, other = Fn(lambda _, x: nn.Softmax(0)(x)), nn.Tanh()
    dump = record(model, lambda: other(model(torch.ones(2))))
    assert [call.module for call in find(dump, kind="module")] == ["(Softmax)", ""]
    assert only(dump, "tanh").call is None


def test_shared_module_that_is_no_attribute_belongs_to_each_caller(record):
    shared = nn.Sequential(nn.Tanh())
    model = nn.Sequential(Fn(lambda _, x: shared(x)), Fn(lambda _, x: shared(x)))
    dump = record(model, lambda: train(model))
    assert [call.module for call in find(dump, "tanh")] == [f"{n}.(Sequential).0" for n in (0, 1, 1, 0)]


def test_lazy_module(record):
    model = nn.LazyLinear(2)
    dump = record(model, lambda: train(model))
    assert dump.complete
    assert "weight" in by_path(only(dump, kind="module", phase="backward").outputs)


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(npu_probe.ProbeError, match=r"Give an nn\.Module"):
        npu_probe.capture(torch.relu, tmp_path)


def test_what_a_module_writes_in_place_is_a_result(record):
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(inplace=True)), torch.randn(8, 2)
    dump = record(model, lambda: model(x), level="L0", task="tensor")
    norm, relu = only(dump, "BatchNorm"), only(dump, "ReLU")
    assert torch.equal(by_path(norm.outputs)["running_mean"].tensor(), model[0].running_mean)
    assert (relu.inputs[0].written, len(relu.outputs), norm.inputs[0].written) == (True, 1, False)


@pytest.mark.parametrize("wrap", [lambda y: torch.distributions.Normal(y, 1.0), lambda y: y.numpy()])
def test_result_that_is_an_object_or_an_array_is_measured(wrap, record):
    model = Fn(lambda _, x: wrap(x * 2))
    assert only(record(model, lambda: model(torch.ones(4)), level="L0")).outputs[0].norm == 4.0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_trace_does_not_stop_the_recording(record):
    model, x = nn.Linear(2, 2), torch.ones(2)
    dump = record(model, lambda: (torch.jit.trace(model, x, check_trace=False), model(x)))
    assert dump.complete
    assert len(find(dump, kind="module")) == 1


def test_enums_and_dtypes_are_recorded_by_name(record):
    model, reduce_op = nn.Identity(), torch.distributed.ReduceOp
    model.mode, model.cast = enum.Enum("Mode", "FAST EXACT").EXACT, torch.bfloat16
    model.reduction, model.wrapped, model.device = reduce_op.AVG, reduce_op(reduce_op.MAX), torch.device("cpu")
    assert only(record(model, lambda: model(torch.ones(1)), level="L0")).arguments == {
        "training": True,
        "mode": "Mode.EXACT",
        "cast": "torch.bfloat16",
        "reduction": "ReduceOp.AVG",
        "wrapped": "ReduceOp.MAX",
    }


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_gradients_of_parameters_are_measured_at_any_size(level, record):
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        model(torch.arange(8)).square().sum().backward()
        optimizer.step()

    dump = record(model, run, level=level, max_tensor_bytes=10_000)
    values = [value for call in find(dump, kind="module") for value in (*call.inputs, *call.outputs)]
    large = [value for value in values if value.role == "gradient" and value.shape == (1000, 16)]
    assert [value.path for value in large] == ["weight", "0.weight.grad", "0.weight.grad"]
    assert [value.norm for value in large] == pytest.approx([model[0].weight.grad.norm().item()] * 3)
    assert not any(value.unseen_write for value in values)


def test_an_update_has_its_loss_scale_and_tensor_settings_as_inputs(record):
    model, outside = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
    groups = [{"params": model.parameters()}, {"params": [outside], "lr": torch.tensor(0.25)}]
    optimizer, scaler = torch.optim.AdamW(groups, torch.tensor(0.5), fused=True), torch.amp.GradScaler("cpu", 1024)

    def run():
        scaler.scale(model(outside).sum()).backward()
        scaler.step(optimizer)

    update = only(record(model, run), "AdamW")
    settings = {value.path: value.max for value in update.inputs if value.role == "activation"}
    assert settings == {"lr": 0.5, "lr of group 1": 0.25, "grad_scale": 1024}
    assert [value.path for value in update.outputs] == ["weight", "bias", "2"]


def test_callbacks_at_the_end_of_a_backward_pass_belong_to_it(record):
    model, total = nn.Linear(4, 4), torch.ones(1)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    model.bias.register_hook(lambda _: queue(total.cos_))
    assert only(record(model, lambda: model(torch.ones(4)).sum().backward()), "cos_").phase == "backward"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_has_its_records(record):
    model = torch.jit.script(nn.BatchNorm1d(3))
    run = record(model, lambda: model(torch.randn(5, 3)).sum().backward(), level="L0")
    assert run.complete and "running_mean" in by_path(only(run, phase="forward").outputs)
    assert "weight" in by_path(only(run, phase="backward").outputs)
