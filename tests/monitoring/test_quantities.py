"""Each quantity is what its definition says."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_probe
from npu_probe.config import QUANTITIES
from npu_probe.summary.measure import summarize
from tests.monitoring.training import bits, loss_of, metrics, mlp, monitored, train


def assert_describes(record, tensor):
    (value,) = record.outputs
    assert value.shape == tuple(tensor.shape)
    expected = [float(each(tensor.detach().float())) for each in (torch.min, torch.max, torch.mean, torch.norm)]
    assert [value.min, value.max, value.mean, value.norm] == pytest.approx(expected, rel=1e-5, abs=1e-8)


def test_defaults(tmp_path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    run = monitored(tmp_path, model, optimizer)
    assert (run.steps, run.complete, run.warnings) == ([0, 1, 2], True, [])
    found = metrics(run, 2)
    assert len(found) == 4 * 6
    assert {record.kind for record in found.values()} == {"metric"}
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter]
        tensors = {"grad": parameter.grad, "param": parameter} | {key: state[key] for key in ("exp_avg", "exp_avg_sq")}
        for quantity, tensor in tensors.items():
            record = found[f"{name}:{quantity}"]
            assert_describes(record, tensor)
            assert record.outputs[0].fingerprint == summarize(tensor.detach()).fingerprint
            assert record.module == name.rpartition(".")[0]


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"fused": True}, {"foreach": True, "eps": 1e-3}])
def test_update_is_the_step_that_adam_takes(tmp_path, options):
    model, before = mlp().double(), {}
    model.register_forward_pre_hook(lambda _, args: args[0].double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, **options)
    weight, state = model[0].weight, optimizer.state[model[0].weight]

    def remember(_):
        before.update(weight=weight.detach().clone(), momentum=state.get("exp_avg", weight).clone())

    run = functools.partial(train, tamper=remember)
    found = metrics(monitored(tmp_path, model, optimizer, run, quantities="update,ratio,sign_agreement"), 2)
    ratio = state["exp_avg"] / state["exp_avg_sq"].sqrt()
    for quantity, tensor in {"update": (before["weight"] - weight.detach()) / 0.01, "ratio": ratio}.items():
        assert_describes(found[f"0.weight:{quantity}"], tensor)
        assert found[f"0.weight:{quantity}"].returned["histogram"] == tensor.clamp(-2, 2).histc(64, -2, 2).tolist()
    agreement = (weight.grad * before["momentum"] > 0).double().mean()
    assert 0 < agreement < 1
    assert found["0.weight:sign_agreement"].outputs[0].mean == pytest.approx(float(agreement))


def test_gradient_is_as_received_with_its_norm_before_clipping(tmp_path):
    model, norms = mlp(), []
    run = functools.partial(train, clip=1e-3, tamper=lambda _: norms.append(float(model[0].weight.grad.norm())))
    record = metrics(monitored(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), run), 2)["0.weight:grad"]
    assert_describes(record, model[0].weight.grad)
    assert record.returned["norm_before_clipping"] == pytest.approx(norms[-1])
    assert norms[-1] > 10 * record.outputs[0].norm


def test_absent_gradient_is_absent_and_frozen_parameter_is_left_out(tmp_path):
    model = mlp()
    model.unused = nn.Parameter(torch.ones(2))
    model[0].bias.requires_grad_(False)
    run = monitored(tmp_path, model, torch.optim.Adam(model.parameters()))
    assert [name for name in metrics(run, 1) if name.startswith(("unused", "0.bias"))] == ["unused:param"]
    assert not run.alerts


def test_tied_sparse_complex_and_bf16_parameters(tmp_path):
    model = nn.ModuleDict({"table": nn.Embedding(9, 4, sparse=True), "a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
    model.b.weight = model.a.weight
    model.phase, model.low = nn.Parameter(torch.randn(4, dtype=torch.cfloat)), nn.Parameter(torch.ones(4).bfloat16())
    dense = [parameter for parameter in model.parameters() if parameter is not model.table.weight]
    optimizers = [torch.optim.SparseAdam([model.table.weight]), torch.optim.Adam(dense)]
    with npu_probe.monitor(model, optimizers, tmp_path, quantities=QUANTITIES[2:]):
        for _ in range(2):
            model.zero_grad()
            (model.b(model.a(model.table(torch.tensor([1, 1, 5])))) * model.phase * model.low).abs().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    run = npu_probe.load(tmp_path)
    found = metrics(run, 1)
    assert (run.steps, run.complete) == ([0, 1], True)
    assert "a.weight:grad" in found and "b.weight:grad" not in found
    assert found["table.weight:grad"].outputs[0].norm == pytest.approx(float(model.table.weight.grad.to_dense().norm()))
    assert found["phase:grad"].outputs[0].norm == pytest.approx(float(model.phase.grad.norm()))
    assert_describes(found["low:exp_avg"], optimizers[1].state[model.low]["exp_avg"])


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_activations_of_chosen_modules(tmp_path, reentrant):
    model, x = mlp(), torch.randn(5, 7, requires_grad=True)
    hidden = model[:2](x)
    (expected,) = torch.autograd.grad(model[2:](hidden).sum(), hidden)
    with npu_probe.monitor(model, optimizer := torch.optim.SGD(model.parameters()), tmp_path, modules="Tanh"):
        with torch.no_grad():
            model.eval()(x + 1)
        model.train()
        (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)).sum().backward()
        optimizer.step()
    found = {name: record for name, record in metrics(npu_probe.load(tmp_path), 0).items() if "activation" in name}
    assert list(found) == ["1:activation", "3:activation", "3:activation_grad", "1:activation_grad"]
    assert_describes(found["1:activation"], hidden)
    assert_describes(found["1:activation_grad"], expected)


def test_filters_and_interval(tmp_path):
    model, run = mlp(), functools.partial(train, steps=7)
    options = {"interval": 3, "quantities": ["grad"], "include": "*.weight", "exclude": "2.*"}
    run = monitored(tmp_path, model, torch.optim.Adam(model.parameters()), run, **options)
    assert run.steps == [0, 3, 6]
    assert list(metrics(run, 3)) == ["0.weight:grad", "4.weight:grad"]


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.NAdam]
)
def test_training_is_bit_identical_and_all_is_restored(tmp_path, kind):
    def patched(model, optimizer):
        hooks = [dict(each._post_accumulate_grad_hooks or {}) for each in model.parameters()]
        functions = nn.Module.__call__, torch.amp.GradScaler.step, nn.utils.clip_grad._clip_grads_with_norm_
        return hooks, functions, dict(optimizer._optimizer_step_pre_hooks), dict(optimizer._optimizer_step_post_hooks)

    run = functools.partial(train, clip=0.1)
    run(plain := mlp(), plain_optimizer := kind(plain.parameters()))
    expected = bits(plain, plain_optimizer)
    optimizer = kind((model := mlp()).parameters())
    before = patched(model, optimizer)
    monitored(tmp_path, model, optimizer, run, quantities=QUANTITIES)
    assert bits(model, optimizer) == expected
    assert patched(model, optimizer) == before


def test_monitored_model_and_optimizer_can_be_copied_and_pickled(tmp_path):
    model = mlp()
    with npu_probe.monitor(model, optimizer := torch.optim.Adam(model.parameters()), tmp_path, quantities=QUANTITIES):
        train(*copy.deepcopy((model, optimizer)))
        assert pickle.dumps((model, optimizer))
        loss_of(model, 0).backward()
        optimizer.step()
    assert npu_probe.load(tmp_path).steps == [0]
