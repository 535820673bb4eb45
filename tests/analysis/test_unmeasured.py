"""`nan` and `ranks` claim nothing of a value that was not measured."""

import json

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import npu_probe
from npu_probe.analysis.result import Result
from npu_probe.analysis.single.nan import find_nonfinite
from npu_probe.analysis.single.ranks import check_ranks
from npu_probe.cli import main
from npu_probe.storage.metrics import Sheets
from npu_probe.storage.reader import Run
from npu_probe.summary.model import Summary
from tests.cases.workloads import Fn

pytestmark = pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning")


@pytest.fixture
def lose_gradient(monkeypatch):
    """The embedding's gradient reads as one that the recorder failed to measure."""
    records, read = Run.records, Sheets.read

    def without_summary(run, *args, **kwargs):
        found = list(records(run, *args, **kwargs))
        for value in (value for record in found for value in record.inputs + record.outputs):
            if value.role == "gradient" and value.shape == (100, 16):
                value.content.summary = Summary()
                value.content.line.status, value.content.line.reason = "skipped", "reading it failed"
        return iter(found)

    def without_figures(sheets, number):
        sheet = read(sheets, number)
        sheet.figures[[part.metric.name == "0.weight:grad" for part in sheet.parts]] = float("nan")
        return sheet

    monkeypatch.setattr(Run, "records", without_summary)
    monkeypatch.setattr(Sheets, "read", without_figures)


def step(folder, factor=1.0, rate=0.1, frozen=False, monitor=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 4))
    model[1].bias.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    model[0].weight.register_hook(lambda gradient: gradient * factor)
    with npu_probe.monitor(model, optimizer, folder) if monitor else npu_probe.capture(model, folder):
        model(torch.arange(8)).square().sum().backward()
        optimizer.step()


def on_two_ranks(folder, run):
    store = FakeStore()
    for rank in (0, 1):
        dist.init_process_group("fake", rank=rank, world_size=2, store=store)
        try:
            run(rank)
        finally:
            dist.destroy_process_group()
    return npu_probe.load(folder)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_nan_does_not_call_an_unmeasured_input_finite(level, record):
    model = nn.Sequential(Fn(lambda _, x: x.repeat(100).log()), Fn(lambda _, x: x.sum()))
    x = torch.randn(10)
    run = record(model, lambda: model(x), level=level, max_tensor_bytes=1024)
    result = find_nonfinite(run)
    (culprit,) = result.culprits
    assert culprit.cause == "unmeasured_input" and "finite" not in culprit.detail
    assert "test_unmeasured.py:" in result.gaps[0] and "--steps 0 --max-tensor-bytes 8000 " in result.gaps[0]
    assert "it first shows in 1" in CliRunner().invoke(main, ["nan", str(run.path)]).output
    again = find_nonfinite(record(model, lambda: model(x), level=level, max_tensor_bytes=8000))
    assert (again.culprits[0].module, again.culprits[0].cause) == ("0", "invalid")


def test_nan_is_not_clean_beside_an_unmeasured_gradient(tmp_path, lose_gradient):
    step(tmp_path)
    result = find_nonfinite(npu_probe.load(tmp_path))
    assert result.verdict == "inconclusive" and "0.weight.grad" in result.gaps[0]


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_nan_in_one_gradient_matters_without_an_optimizer(level, record):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].bias.register_hook(lambda gradient: gradient * torch.zeros(()).reciprocal() * 0)
    run = record(model, lambda: model(torch.ones(4)).sum().backward(), level=level)
    assert find_nonfinite(run).verdict == "nonfinite"


def test_ranks_says_that_a_gradient_agreed_only_if_it_was_compared(tmp_path, lose_gradient):
    result = check_ranks(on_two_ranks(tmp_path, lambda rank: step(tmp_path, rate=1 + rank)))
    details = {culprit.name: culprit.detail for culprit in result.culprits}
    assert "Its gradient was not compared" in details["0.weight"]
    assert "though its gradient did not" in details["1.weight"]


@pytest.mark.parametrize("monitor", [False, True])
def test_an_unmeasured_replica_is_a_gap(tmp_path, monitor, lose_gradient):
    run = on_two_ranks(tmp_path, lambda rank: step(tmp_path, monitor=monitor))
    result = check_ranks(run)
    assert isinstance(result, Result) and result.verdict == "inconclusive"
    assert "0.weight" in result.gaps[0] and "npu-probe run" in result.gaps[0]
    assert check_ranks(run, ignore=["0.*"]).passed


def test_a_gradient_that_one_rank_lacks_is_no_pass(tmp_path):
    result = check_ranks(on_two_ranks(tmp_path, lambda rank: step(tmp_path, frozen=rank == 1)))
    assert not result.passed and "none on rank 1" in result.gaps[0]


def test_a_pass_of_ranks_names_only_what_was_compared(tmp_path):
    def infer(_):
        torch.manual_seed(0)
        with npu_probe.capture(model := nn.Linear(4, 4), tmp_path):
            model(torch.ones(4))

    on_two_ranks(tmp_path, infer)
    assert (
        CliRunner().invoke(main, ["ranks", str(tmp_path)]).output.startswith("CLEAN: the ranks agree on parameters (")
    )
    assert json.loads(CliRunner().invoke(main, ["ranks", str(tmp_path), "--json"]).output)["compared"] == ["parameters"]
