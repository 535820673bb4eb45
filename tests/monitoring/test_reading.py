"""`show`, `export` and `ranks` on monitored runs."""

import csv
import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import npu_probe
from tests.monitoring.training import metrics, mlp, train
from tests.test_cli import invoke

STEPS, SPIKE = 10, 7


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("monitored"), nn.Sequential()
    model.add_module("=cmd", mlp())
    optimizer = torch.optim.Adam(model.parameters())
    with npu_probe.monitor(model, optimizer, folder, quantities="grad,exp_avg,update"):
        train(model, optimizer, STEPS, lambda step: step == SPIKE and model[0][2].weight.grad.mul_(1000))
    return folder


def norm(dump, step, name):
    return metrics(npu_probe.load(dump), step)[name].outputs[0].norm


def test_show_has_the_alert_and_the_figures(dump):
    done = invoke("show", dump, "--step", SPIKE, "--match", "*2.weight:grad")
    assert done.exit_code == 0
    assert f"spike at step {SPIKE}, rank 0: =cmd.2.weight:grad" in done.output
    assert f"float32[9, 12] norm {norm(dump, SPIKE, '=cmd.2.weight:grad'):.5g}" in done.output


def test_csv(tmp_path, dump):
    assert invoke("export", dump, "--to", "csv", "-o", tmp_path, "--steps", "6-7").exit_code == 0
    with open(tmp_path / "values.csv", encoding="utf-8") as file:
        rows = {(int(row["step"]), row["name"]): row for row in csv.DictReader(file)}
    assert len(rows) == 2 * 6 * 3
    assert float(rows[SPIKE, "'=cmd.2.weight:grad"]["norm"]) == pytest.approx(norm(dump, SPIKE, "=cmd.2.weight:grad"))
    assert sum(json.loads(rows[6, "'=cmd.2.weight:update"]["histogram"])) == 9 * 12
    assert [alert["step"] for alert in json.loads((tmp_path / "manifest.json").read_text())["alerts"]] == [SPIKE]


def test_tensorboard_reads_the_export(tmp_path, dump):
    assert invoke("export", dump, "--to", "tensorboard", "-o", tmp_path).exit_code == 0
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    expected = [norm(dump, step, "=cmd.2.weight:grad") for step in range(STEPS)]
    assert [each.value for each in events.Scalars("grad norm/=cmd.2.weight")] == pytest.approx(expected)
    assert [each.histogram_value.num for each in events.Histograms("update histogram/=cmd.0.bias")] == [12] * STEPS
    assert [each.step for each in events.Tensors("alerts/spike")] == [SPIKE]


def test_a_target_that_does_not_fit_the_dump_is_refused(tmp_path, dump):
    done = invoke("export", dump, "--to", "pt", "-o", tmp_path / "out")
    assert (done.exit_code, "--to csv or tensorboard" in done.output) == (2, True)
    with npu_probe.capture(model := mlp(), tmp_path / "capture"):
        model(torch.ones(7))
    done = invoke("export", tmp_path / "capture", "--to", "tensorboard", "-o", tmp_path / "out")
    assert (done.exit_code, "is a capture" in done.output) == (2, True)


def test_one_rank_cannot_be_checked_against_others(dump):
    assert invoke("ranks", dump).exit_code == 2
