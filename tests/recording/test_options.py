"""What each option selects, and how a Probe is steered."""

import warnings

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe import ProbeWarning
from npu_probe.recording.values import tracking
from npu_probe.recording.values.tracking import Values
from npu_probe.summary import native
from tests.cases.workloads import Fn, mlp, train
from tests.support import find, only


def calls_per_step(dump):
    return {
        step: len([r for r in dump.records(step) if r.kind == "module" and r.phase == "forward"]) for step in dump.steps
    }


@pytest.mark.parametrize(("level", "kinds"), [("L0", {"module"}), ("L1", {"op"}), ("mix", {"module", "op"})])
def test_level(level, kinds, record):
    model = mlp()
    dump = record(model, lambda: train(model), level=level)
    assert {(r.kind, r.phase) for r in dump.records()} == {(k, p) for k in kinds for p in ("forward", "backward")}


def test_steps_pause_and_flush(tmp_path):
    model = nn.ReLU()
    with npu_probe.capture(model, tmp_path, steps=[0, "2-4"]) as probe:
        for step in range(6):
            (probe.pause if step == 3 else probe.resume)()
            model(torch.ones(1))
            if step == 0:
                npu_probe.flush()
                assert calls_per_step(npu_probe.load(tmp_path)) == {0: 1}
            probe.step()
    assert calls_per_step(npu_probe.load(tmp_path)) == {0: 1, 2: 1, 4: 1}


def test_weight_changed_during_a_pause_is_measured_again(tmp_path):
    model = nn.Linear(128, 128)
    with npu_probe.capture(model, tmp_path) as probe:
        model(torch.ones(128))
        probe.pause()
        model.weight.data.zero_()
        probe.resume()
        model(torch.ones(128))
    assert find(npu_probe.load(tmp_path), kind="module")[1].inputs[1].norm == 0


def test_include_exclude_and_tensors(record):
    model = nn.Sequential(mlp(), mlp())
    dump = record(model, lambda: train(model), include="1", exclude=["*.2", "aten.t"], tensors="addmm")
    assert {r.module for r in dump.records()} == {"1", "1.0", "1.1", "1.3"}
    assert not find(dump, "aten.t.")
    assert all(value.tensor() is not None for r in find(dump, "addmm") for value in (*r.inputs, *r.outputs))
    assert only(dump, "threshold_backward").outputs[0].tensor() is None


def test_excluded_operator_still_counts_as_a_write(record):
    model, x = nn.Linear(128, 128), torch.ones(128)
    dump = record(model, lambda: (model(x), model.weight.data.zero_(), model(x)), exclude="zero_")
    assert find(dump, kind="module")[1].inputs[1].norm == 0


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_phases(phase, record):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    dump = record(model, lambda: (train(model), optimizer.step()), phases=[phase])
    assert {r.phase for r in dump.records()} == {phase}
    assert phase == "optimizer" or find(dump, "Linear", module="3")


def test_token_range(record):
    model = nn.ReLU()

    def run():
        for token in range(5):
            model(torch.tensor([float(token)]))

    within = record(model, run, level="L0", token_range=(1, 2))
    assert [(r.step, r.root, r.inputs[0].max) for r in within.records()] == [(0, 1, 1.0), (0, 2, 2.0)]
    as_steps = record(model, run, level="L0", token_range=(1, 2), step_on="forward")
    assert [(r.step, r.inputs[0].max) for r in as_steps.records()] == [(1, 1.0), (2, 2.0)]


def test_step_on_forward_keeps_backward_and_loss_module_in_the_step(record):
    model, loss = nn.Linear(2, 2), nn.MSELoss()
    dump = record(
        None, lambda: [loss(model(torch.ones(2)), torch.ones(2)).backward() for _ in range(3)], step_on="forward"
    )
    assert calls_per_step(dump) == {0: 2, 1: 2, 2: 2}
    assert [r.step for r in find(dump, "Linear", phase="backward")] == [0, 1, 2]


@pytest.mark.parametrize("step_on", ["optimizer", "auto"])
def test_step_on_optimizer_with_accumulation_and_two_optimizers(step_on, record):
    model = nn.Linear(16, 2)

    def run():
        optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
        for _ in range(2):
            for _ in range(3):
                train(model)
            for optimizer in optimizers:
                optimizer.step()

    dump = record(model, run, step_on=step_on)
    assert calls_per_step(dump) == {0: 3, 1: 3}
    assert [r.step for r in find(dump, "add_", phase="optimizer")] == [0, 0, 1, 1]


def test_update_is_a_record_so_that_l0_checks_the_last_one(record):
    def run(rate):
        torch.manual_seed(0)
        model = nn.Linear(16, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        return record(model, lambda: (train(model), optimizer.step()), level="L0")

    (culprit,) = npu_probe.compare(run(0.11), run(0.1)).culprits
    assert (culprit.op, culprit.phase) == ("SGD", "optimizer")
    assert "lr 0.11 against 0.1" in culprit.detail


def test_closure_of_an_optimizer_is_forward(record):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    dump = record(model, lambda: optimizer.step(lambda: model(torch.ones(2)).sin().sum().backward()))
    assert only(dump, "sin").phase == "forward"
    assert {r.phase for r in find(dump, "aten.add_")} == {"optimizer"}


def test_step_inside_a_module_call_loses_nothing(tmp_path):
    model = Fn(lambda _, x: (probe.step(), x * 2)[1])
    with npu_probe.capture(model, tmp_path) as probe:
        model(torch.ones(4))
    call = only(npu_probe.load(tmp_path), kind="module")
    assert (call.step, call.inputs[0].norm, call.outputs[0].norm) == (1, 2.0, 4.0)


def masked_then_root(_, x):
    return x.masked_fill(x > 5, -torch.inf).exp().sub(2).sqrt()


def test_on_nonfinite_raises_at_the_call_that_made_it(tmp_path):
    model = nn.Sequential(Fn(masked_then_root), nn.Tanh())
    stopped = pytest.raises(npu_probe.ProbeError, match=r"(?s)begins in 0 .*aten\.sqrt.*test_options\.py.*made 1 NaN")
    with stopped, npu_probe.capture(model, tmp_path, on_nonfinite="raise"):
        model(torch.tensor([1.0, 9.0]))
    dump = npu_probe.load(tmp_path)
    assert only(dump, "sqrt").outputs[0].nan_count == 1
    assert not find(dump, "tanh")


def test_on_nonfinite_warns_once(record):
    with pytest.warns(ProbeWarning, match="made 1 Inf") as caught:
        record(None, lambda: [torch.zeros(1).log() for _ in range(2)], on_nonfinite="warn")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "no_such.*"}, r"Nothing was recorded.*'no_such\.\*' matched nothing"),
        ({"steps": [7]}, "Nothing was recorded.*`steps` is 7"),
        ({"tensors": "no_such"}, "tensors pattern 'no_such' matched nothing"),
    ],
)
def test_empty_selection_says_so(options, message, record):
    model = mlp()
    with pytest.warns(ProbeWarning, match=message):
        dump = record(model, lambda: train(model), **options)
    assert len(dump.warnings) == 1


def test_rank_that_is_not_selected_writes_nothing(tmp_path):
    with pytest.warns(ProbeWarning, match="`ranks` is 3"), npu_probe.capture(tmp_path / "dump", ranks=[3]) as probe:
        probe.step()
    assert not (tmp_path / "dump").exists()


def test_second_capture_is_refused_and_the_first_goes_on(tmp_path):
    with npu_probe.capture(tmp_path / "first"):
        with pytest.raises(npu_probe.ProbeError, match="Close it"):
            npu_probe.capture(tmp_path / "second")
        torch.ones(1)
    assert find(npu_probe.load(tmp_path / "first"), "ones")


@pytest.mark.parametrize("method", [(Values, "_read"), (tracking, "relation")], ids=["before", "after"])
def test_fault_of_ours_never_reaches_the_run(method, record, monkeypatch, caplog):
    monkeypatch.setattr(native, "AVAILABLE", False)  # so the short path hands each tensor to Python
    monkeypatch.setattr(*method, lambda *_, **__: 1 / 0)
    model, results = mlp(), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dump = record(model, lambda: results.extend(train(model)))
    assert len(results) == 2
    assert len(caplog.records) == 1
    assert not dump.complete
    assert "ZeroDivisionError" in dump.warnings[0]
