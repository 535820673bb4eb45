"""DDP and FSDP2 on two ranks. The job itself asserts that the monitor changes no bit and starts no collective."""

import functools
from pathlib import Path

import pytest
import torch

import npu_probe
from npu_probe.storage.merging import Tables
from npu_probe.storage.metrics import NORM, UNCLIPPED
from tests.distributed.conftest import launch
from tests.monitoring.sharded_job import CLIP, FAULTY_STEP, STEPS
from tests.monitoring.training import loss_of, metrics, mlp, monitored, train

pytestmark = pytest.mark.slow
STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    return launch(Path(__file__).with_name("sharded_job.py"), tmp_path_factory.mktemp("sharded"))


@STRATEGIES
def test_merged_figures_are_those_of_a_single_process(dumps, tmp_path, strategy):
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), lr=0.01)
    quantities = "grad,param,exp_avg,exp_avg_sq,update,ratio"
    alone = monitored(
        tmp_path, model, optimizer, functools.partial(train, steps=STEPS, clip=CLIP), quantities=quantities
    )
    run = npu_probe.load(dumps / f"{strategy}-all")
    assert (run.ranks, run.complete, run.alerts) == ([0, 1], True, [])
    for step in range(STEPS):
        table = Tables(run).read(step)
        merged = {table.rows[at].metric.name: table.figures[at] for at in table.once}
        assert not table.layout.partial.any()
        for name, record in metrics(alone, step).items():
            assert merged[name][NORM] == pytest.approx(record.outputs[0].norm, rel=1e-3), name
            if record.op == "grad":
                assert merged[name][UNCLIPPED] == pytest.approx(record.returned["norm_before_clipping"], rel=1e-3)
    shapes = [metrics(run, 0, rank)["2.weight:exp_avg"].outputs[0].shape for rank in run.ranks]
    assert shapes == ([(5, 12), (4, 12)] if strategy == "fsdp" else [(9, 12)] * 2)


@STRATEGIES
@pytest.mark.parametrize("rank", [0, 1])
def test_local_gradient_is_that_of_the_ranks_own_data(dumps, strategy, rank):
    loss_of(model := mlp(), 0, slice(8 * rank, 8 * rank + 8)).backward()
    found = metrics(npu_probe.load(dumps / f"{strategy}-all"), 0, rank)
    for name, parameter in model.named_parameters():
        assert found[f"{name}:local_grad"].outputs[0].norm == pytest.approx(float(parameter.grad.norm()), rel=1e-5)


@STRATEGIES
@pytest.mark.parametrize("kind", ["spike", "nonfinite"])
def test_planted_fault(dumps, strategy, kind):
    alerts = npu_probe.load(dumps / f"{strategy}-{kind}").alerts
    assert {(alert.kind, alert.parameter, alert.step) for alert in alerts} == {(kind, "2.weight", FAULTY_STEP)}


@STRATEGIES
def test_local_gradients_tell_which_rank_made_a_nan(dumps, strategy):
    alerts = npu_probe.load(dumps / f"{strategy}-local").alerts
    assert {alert.rank: alert.inherited for alert in alerts} == {0: True, 1: False}
