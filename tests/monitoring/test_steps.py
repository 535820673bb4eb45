"""Steps follow the optimizer, however the loop is written."""

import functools

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe import ProbeError, ProbeWarning
from tests.monitoring.training import bits, loss_of, metrics, mlp, monitored, train


def norms(run, step):
    return {name: record.outputs[0].norm for name, record in metrics(run, step).items()}


def adam_run(folder, run=train, wrap=lambda model: model, **options):
    model = mlp()
    return monitored(folder, wrap(model), torch.optim.Adam(model.parameters(), lr=0.01), run, **options)


def test_accumulated_micro_batches_make_one_step(tmp_path):
    def in_halves(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            for rows in (slice(8), slice(8, None)):
                (loss_of(model, step, rows) / 2).backward()
            optimizer.step()

    options = {"quantities": "grad,local_grad,exp_avg"}
    halves, whole = adam_run(tmp_path / "halves", in_halves, **options), adam_run(tmp_path / "whole", **options)
    assert halves.steps == [0, 1, 2]
    assert norms(halves, 2) == pytest.approx(norms(whole, 2), rel=1e-4)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scale_is_divided_out_and_a_skipped_step_is_marked(tmp_path, fused, unscale_first):
    def scaled(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for batch, overflow in ((0, 1), (1, torch.inf), (1, 1)):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch) * overflow).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            scaler.step(optimizer)
            scaler.update()

    options = {"quantities": "grad,local_grad,param,exp_avg", "modules": "2"}
    scaled(plain := mlp(), plain_optimizer := torch.optim.Adam(plain.parameters(), lr=0.01, fused=fused))
    expected = bits(plain, plain_optimizer)
    optimizer = torch.optim.Adam((model := mlp()).parameters(), lr=0.01, fused=fused)
    run = monitored(tmp_path / "scaled", model, optimizer, scaled, **options)
    assert bits(model, optimizer) == expected
    reference = adam_run(tmp_path / "plain", **options)
    assert (run.steps, run.alerts) == ([0, 1, 2], [])
    assert norms(run, 0) == pytest.approx(norms(reference, 0), rel=1e-4)
    assert norms(run, 2) == pytest.approx(norms(reference, 1), rel=1e-4)
    gradients = [metrics(run, step)["0.weight:grad"] for step in run.steps]
    assert [(each.flags, each.returned["loss_scale"]) for each in gradients] == [
        ((), 1024),
        (("skipped",), 1024),
        ((), 512),
    ]


def test_closure(tmp_path):
    def with_closure(model, optimizer):
        def closure(step):
            optimizer.zero_grad()
            (loss := loss_of(model, step)).backward()
            return loss

        optimizer.step(functools.partial(closure, 0))
        assert optimizer.step(closure=functools.partial(closure, 1)) > 0

    assert norms(adam_run(tmp_path / "closure", with_closure), 1) == norms(adam_run(tmp_path / "plain"), 1)


def test_optimizer_that_is_skipped_in_some_steps(tmp_path):
    model = mlp()
    often, seldom = torch.optim.Adam(model[0].parameters()), torch.optim.Adam(model[2:].parameters())
    with npu_probe.monitor(model, [often, seldom], tmp_path, quantities="grad", include="*.bias"):
        for step in range(5):
            loss_of(model, step).backward()
            often.step()
            if step % 2 == 0:
                seldom.step()
    run = npu_probe.load(tmp_path)
    assert [len(metrics(run, step)) for step in run.steps] == [3, 1, 3, 1, 3]


def test_optimizer_whose_step_calls_another_step_makes_one_step(tmp_path):
    class Derived(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.Adam(mlp().parameters())  # torch hooks the `step` of each class that is instantiated
    run = monitored(tmp_path, model := mlp(), Derived(model.parameters()))
    assert run.steps == [0, 1, 2]
    assert len(metrics(run, 1)) == len(list(run.records(step=1))) == 24


def test_scheduler_and_a_group_that_is_added_later(tmp_path, recwarn):
    model = mlp()
    with npu_probe.monitor(model, optimizer := torch.optim.Adam(model[:3].parameters()), tmp_path):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        train(model, optimizer, 1)
        scheduler.step()
        optimizer.add_param_group({"params": model[4].parameters()})
        train(model, optimizer, 1)
    run = npu_probe.load(tmp_path)
    assert ["4.weight:exp_avg" in metrics(run, step) for step in run.steps] == [False, True]
    assert not recwarn


class Homemade:
    def __init__(self, parameters):
        self.parameters = list(parameters)

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None

    def step(self):
        for parameter in self.parameters:
            parameter.data -= 0.1 * parameter.grad


def test_unknown_optimizer_gets_gradients_parameters_and_a_warning(tmp_path):
    optimizer = Homemade((model := mlp()).parameters())
    with pytest.warns(ProbeWarning, match="Homemade is not known") as caught:
        run = monitored(tmp_path, model, optimizer)
    assert len(caught) == len(run.warnings) == 1
    assert {record.op for record in run.records()} == {"grad", "param"}
    assert norms(run, 2)["0.weight:param"] == pytest.approx(float(model[0].weight.detach().norm()))
    assert "step" not in vars(optimizer)


@pytest.mark.slow
def test_compiled_model_and_compiled_update(tmp_path):
    graphs = []

    def compile_it(target):
        return torch.compile(target, backend=lambda graph, _: graphs.append(graph) or graph)

    def compiled_update(model, optimizer):
        optimizer.step = compile_it(optimizer.step)
        train(model, optimizer)

    expected = norms(adam_run(tmp_path / "eager"), 2)
    assert norms(adam_run(tmp_path / "model", wrap=compile_it), 2) == expected
    assert len(graphs) == 1
    assert norms(adam_run(tmp_path / "update", compiled_update), 2) == pytest.approx(expected, rel=1e-4)


def test_gradients_of_an_update_that_raises_are_kept(tmp_path):
    optimizer = torch.optim.SparseAdam((model := mlp()).parameters())
    with pytest.raises(RuntimeError, match="dense gradients"):
        monitored(tmp_path, model, optimizer)
    assert "0.weight:grad" in metrics(npu_probe.load(tmp_path), 0)


def test_monitor_inside_a_capture_adds_nothing_to_it(tmp_path):
    for name in ("alone", "both"):
        optimizer = torch.optim.Adam((model := mlp()).parameters())
        with npu_probe.capture(model, tmp_path / name):
            if name == "both":
                monitored(tmp_path / "monitor", model, optimizer, quantities="grad,update,local_grad", modules="*")
            else:
                train(model, optimizer)
    alone, both = ([record.name for record in npu_probe.load(tmp_path / name).records()] for name in ("alone", "both"))
    assert alone == both


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intervall": 2}, "Did you mean 'interval'"),
        ({"interval": 0}, "from 1 up"),
        ({"quantities": ["grads"]}, "'grad'"),
        ({"modules": "decoder"}, "matches no module"),
        ({"optimizer": None}, "Give the optimizer"),
        ({"optimizer": torch.optim.Adam}, "Give the optimizer"),
        ({"on_alert": "capture"}, "capture_on_alert"),
        ({"spike_factor": 1}, "above 1"),
        ({"dump_path": None}, "No folder"),
    ],
)
def test_bad_option_fails_before_anything_is_written(tmp_path, options, message):
    model = mlp()
    with pytest.raises(ProbeError, match=message):
        npu_probe.monitor(model, **{"optimizer": torch.optim.Adam(model.parameters()), "dump_path": tmp_path} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": lambda *_: None}, "made no step"),
        ({"include": ["0.*", "decoder*"]}, "matched no parameter"),
        ({"task": "tensor"}, "`task` has no effect"),
    ],
)
def test_silence_is_explained(tmp_path, options, message):
    with pytest.warns(ProbeWarning, match=message):
        assert message in str(adam_run(tmp_path, **options).warnings)


def test_spent_budget_does_not_stop_training(tmp_path):
    with pytest.warns(ProbeWarning):
        run = adam_run(tmp_path, functools.partial(train, steps=30), max_bytes="100k")
    assert not run.complete
    assert 0 < len(run.steps) < 30


def test_a_parameter_whose_storage_was_freed_is_skipped(tmp_path):
    model, flat = nn.Linear(4, 4), torch.randn(1 << 20)
    model.offloaded = nn.Parameter(flat[4096:])
    flat.untyped_storage().resize_(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with npu_probe.monitor(model, optimizer, tmp_path, quantities="grad,param"):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    dump = npu_probe.load(tmp_path)
    values = {name: record.outputs[0] for name, record in metrics(dump, 0).items()}
    assert dump.complete and values["weight:param"].norm
    assert "freed" in values["offloaded:param"].reason
