"""An alert names the first parameter and step, and a healthy run raises none."""

import contextlib
import functools
import logging

import pytest
import torch
from torch import nn

import npu_probe
from tests.monitoring.training import bits, loss_of, mlp, monitored, train


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2))

    def loss():
        ids = (torch.randint(64, (4, 1)) + torch.arange(8) * 3) % 64
        return model(input_ids=ids, labels=ids).loss

    return model, torch.optim.AdamW(model.parameters(), lr=3e-3), loss


def classifier():
    """The bias before the batch norm has a gradient that is rounding noise."""
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 2)
    model = nn.Sequential(*layers)

    def loss():
        images = torch.randn(16, 1, 6, 6)
        return nn.functional.cross_entropy(model(images), (images.mean((1, 2, 3)) > 0).long())

    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), loss


def experts():
    """Some experts get a gradient in few steps, and the scalar's gradient crosses zero."""
    model = nn.ModuleList(mlp(seed) for seed in range(4))
    model.gain = nn.Parameter(torch.ones(()))

    def loss():
        chosen = int(torch.multinomial(torch.tensor([20.0, 5, 2, 1]), 1))
        x = torch.randn(4, 7)
        return (model.gain * model[chosen](x) - x[:, :3]).abs().mean()

    return model, torch.optim.Adam(model.parameters(), lr=0.01), loss


def fit(folder, workload, steps, tamper=lambda model, step: None, **options):
    model, optimizer, loss = workload()
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    with npu_probe.monitor(model, optimizer, folder, **options) as monitor:
        for step in range(steps):
            optimizer.zero_grad()
            loss().backward()
            tamper(model, step)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            warmup.step()
    run = npu_probe.load(folder)
    assert (run.alerts, len(run.steps)) == (monitor.alerts, steps)
    return brief(run.alerts)


def brief(alerts):
    return [(alert.kind, f"{alert.parameter}:{alert.quantity}", alert.step) for alert in alerts]


@pytest.mark.parametrize("workload", [language_model, classifier, experts])
@pytest.mark.slow
def test_healthy_run_raises_none(tmp_path, workload):
    assert fit(tmp_path, workload, 300) == []


@pytest.mark.parametrize(("kind", "factor"), [("spike", 50), ("spike", 1e7), ("nonfinite", torch.nan), ("vanished", 0)])
def test_planted_fault_is_named_although_clipping_spreads_it(tmp_path, caplog, kind, factor):
    name = "model.layers.1.self_attn.k_proj.weight"

    def tamper(model, step):
        if step == 17:
            model.get_parameter(name).grad.mul_(factor)

    with caplog.at_level(logging.WARNING, "npu_probe"):
        assert fit(tmp_path, language_model, 25, tamper) == [(kind, f"{name}:grad", 17)]
    assert f"step 17, rank 0: {name}:grad" in caplog.text


def planted(folder, tamper, steps=12, **options):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    run = functools.partial(train, steps=steps, tamper=lambda step: tamper(model, optimizer, step))
    return brief(monitored(folder, model, optimizer, run, **options).alerts)


@pytest.mark.parametrize(("kind", "factor"), [("spike", 1e3), ("nonfinite", torch.inf)])
def test_fault_in_backward_is_named_where_it_enters_whatever_the_order_of_declaration(tmp_path, kind, factor):
    first, _, middle, _, last = mlp()
    model, path = nn.ModuleDict({"middle": middle, "last": last, "first": first}), nn.Sequential(first, middle, last)
    with npu_probe.monitor(model, optimizer := torch.optim.Adam(model.parameters()), tmp_path) as monitor:
        train(path, optimizer, 8)
        last.register_full_backward_hook(lambda _, grads, __: (grads[0] * factor,))
        train(path, optimizer, 1)
    (alert,) = monitor.alerts
    assert (alert.kind, alert.parameter.split(".")[0], alert.step, alert.others) == (kind, "middle", 8, 3)


def test_nan_in_a_weight_is_named_and_not_the_gradients_that_it_spoils(tmp_path):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with npu_probe.monitor(model, optimizer, tmp_path) as monitor:
        train(model, optimizer, 4)
        model[2].bias.data[3] = torch.nan
        train(model, optimizer, 4)
    assert brief(monitor.alerts) == [("nonfinite", "2.bias:param", 4)]


def test_nan_in_the_optimizers_state(tmp_path):
    def tamper(model, optimizer, step):
        if step == 5:
            optimizer.state[model[2].weight]["exp_avg_sq"][0, 0] = torch.nan

    assert planted(tmp_path, tamper) == [("nonfinite", "2.weight:exp_avg_sq", 5)]


def test_nan_in_the_forward_pass_names_the_module(tmp_path):
    def tamper(model, _, step):
        if step == 2:
            model[3].forward = torch.log

    assert planted(tmp_path, tamper, modules="*") == [("nonfinite", "3:activation", 3)]


def test_lasting_condition_raises_one_alert_and_a_later_spike_another(tmp_path):
    def tamper(model, _, step):
        model[0].bias.grad.mul_(0 if step >= 8 else 1)
        model[2].bias.grad.mul_(100 if step in (10, 14) else 1)

    expected = [("vanished", "0.bias:grad", 8), ("spike", "2.bias:grad", 10), ("spike", "2.bias:grad", 14)]
    assert planted(tmp_path / "all", tamper, 20) == expected
    assert planted(tmp_path / "unrecorded", tamper, 20, quantities="param") == expected
    assert planted(tmp_path / "some", tamper, 20, spike_factor=1000) == expected[:1]
    assert planted(tmp_path / "none", tamper, 20, alerts=False) == []


def test_scaler_that_never_recovers_is_an_alert(tmp_path):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=16)
    model[2].bias.register_hook(lambda grad: grad * torch.nan)
    with npu_probe.monitor(model, optimizer := torch.optim.Adam(model.parameters()), tmp_path) as monitor:
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert brief(monitor.alerts) == [("nonfinite", "2.bias:grad", 4)]
    assert "5 update(s) in a row were skipped" in monitor.alerts[0].detail


def spike_at_six(model, _, step):
    model[2].bias.grad.mul_(100 if step in (6, 9) else 1)


def test_callback_may_stop_the_run_and_loses_nothing(tmp_path):
    def stop(alert):
        raise KeyboardInterrupt(alert.parameter)

    with pytest.raises(KeyboardInterrupt, match=r"2\.bias"):
        planted(tmp_path, spike_at_six, on_alert=stop)
    run = npu_probe.load(tmp_path)
    assert (run.steps[-1], len(run.alerts), run.complete) == (6, 1, True)


def test_alert_captures_the_next_step(tmp_path):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    train(model, optimizer, 12, lambda step: spike_at_six(model, optimizer, step))
    expected = bits(model, optimizer)
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    run = functools.partial(train, steps=12, tamper=lambda step: spike_at_six(model, optimizer, step))
    assert len(monitored(tmp_path, model, optimizer, run, capture_on_alert=True, task="tensor").alerts) == 2
    assert bits(model, optimizer) == expected
    (folder,) = (tmp_path / "alerts").iterdir()
    captured = npu_probe.load(folder)
    assert (folder.name, captured.steps, captured.complete, captured.warnings) == ("step7", [7], True, [])
    records = list(captured.records())
    assert {record.phase for record in records} == {"forward", "backward", "optimizer"}
    assert next(each for each in records if each.module == "4").outputs[0].tensor() is not None


def clip(model, limit=1.0, **options):
    return nn.utils.clip_grad_norm_(model.parameters(), limit, **options)


ENDINGS = {
    "raises": lambda model, optimizer: (clip(model, error_if_nonfinite=True), optimizer.step()),
    "skips by hand": lambda model, optimizer: clip(model).isfinite() and optimizer.step(),
    "clips twice": lambda model, optimizer: (clip(model), clip(model, torch.inf), optimizer.step()),
    "clips values": lambda model, optimizer: (nn.utils.clip_grad_value_(model.parameters(), 1), optimizer.step()),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_infinite_gradient_is_named_however_the_iteration_ends(tmp_path, ending):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with contextlib.suppress(RuntimeError), npu_probe.monitor(model, optimizer, tmp_path):
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            model[2].weight.grad[0, 0] += torch.inf if step == 3 else 0
            ENDINGS[ending](model, optimizer)
    assert [(a.kind, a.parameter, a.step) for a in npu_probe.load(tmp_path).alerts] == [("nonfinite", "2.weight", 3)]


def test_a_nan_after_the_last_recorded_step_is_seen_at_the_end(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with npu_probe.monitor(model, optimizer, tmp_path, interval=4):
        train(model, optimizer, 7, lambda step: step == 6 and model[2].bias.grad.fill_(torch.nan))
    run = npu_probe.load(tmp_path)
    assert ([(each.parameter, each.quantity) for each in run.alerts], run.steps) == ([("2.bias", "param")], [0, 4])
