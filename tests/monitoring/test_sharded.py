"""DDP and FSDP2 on two ranks. The model has tied, frozen and unused parameters, and a step has two micro-batches."""

import functools
import json

import pytest
import torch

import npu_probe
from npu_probe.storage.metrics import UNCLIPPED
from tests.monitoring import sharded_job as job
from tests.monitoring.deepspeed_training import MICRO_BATCHES, adam
from tests.monitoring.ranks import assert_whole, facts, launch, merged, split_parameters
from tests.support import FSDP_SUMS, needs_fsdp_mean
from tests.test_cli import invoke

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded")]  # one launch serves all
STATE = ("grad", "param", "exp_avg", "exp_avg_sq")
each_strategy = pytest.mark.parametrize("strategy", job.STRATEGIES)
ddp_and_fsdp = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    launch("sharded_job", folder)
    return folder


@functools.cache
def reference():
    """One process on both ranks' data, by step, parameter and quantity."""
    optimizer, expected = adam(model := job.build()), {}
    for step in range(job.STEPS):
        optimizer.zero_grad()
        torch.stack([model(batch) for rank in range(2) for batch in job.tokens(step, rank)]).mean().backward()
        used = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        expected |= {(step, name, "unclipped"): grad.clone() for name, grad in used.items()}
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), job.CLIP) > job.CLIP
        optimizer.step()
        expected |= {(step, *key): tensor for key, tensor in job.whole_tensors(model, optimizer).items()}
    return expected


@pytest.mark.parametrize(
    "strategy", [each for each in job.STRATEGIES if "bf16" not in each and not (FSDP_SUMS and "fsdp" in each)]
)
def test_merged_figures_are_those_of_a_single_process(folder, strategy):
    found = {key: copies for key, copies in merged(folder / f"{strategy}-all").items() if key[2] in STATE}
    assert set(found) == {key for key in reference() if key[2] in STATE}
    for (step, name, quantity), copies in found.items():
        assert_whole(copies, reference()[step, name, quantity], (step, name, quantity), rel=1e-3)
        for _, figures, _ in copies if quantity == "grad" else ():
            assert figures[UNCLIPPED] == pytest.approx(float(reference()[step, name, "unclipped"].norm()), rel=1e-3)


@each_strategy
def test_merged_figures_are_those_of_the_tensors_that_torch_gathers(folder, strategy):
    path, whole = folder / f"{strategy}-all", facts(folder)[0][strategy]["off"]["whole"]
    found = {key[1:]: copies for key, copies in merged(path).items() if key[0] == job.STEPS - 1 and key[2] in STATE}
    assert set(found) == set(whole) - {"rng"}
    for key, copies in found.items():
        assert_whole(copies, whole[key], key, rel=1e-5)
        assert {row.dtype for row, *_ in copies} == {"float32"}
    assert ("up.weight" in split_parameters(path)) == strategy.startswith("fsdp")
    run = npu_probe.load(path)
    assert (run.ranks, run.complete, run.warnings, run.alerts) == ([0, 1], True, [], [])


@each_strategy
def test_the_monitor_changes_no_bit_starts_no_collective_and_leaves_nothing(folder, strategy):
    for runs in (rank[strategy] for rank in facts(folder)):
        for run in runs.values():  # one of them monitors a single rank
            torch.testing.assert_close(run["whole"], runs["off"]["whole"], rtol=0, atol=0)
            assert run["collectives"] == runs["off"]["collectives"] > 0
            assert run["restored"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp-eager"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_local_gradient_is_what_the_rank_gave_to_the_last_reduction(folder, strategy, rank):
    model, found = job.build(), merged(folder / f"{strategy}-all")
    for batch in job.tokens(0, rank)[-1 if strategy.endswith("eager") else 0 :]:
        (model(batch) / MICRO_BATCHES).backward()
    expected = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    assert {name for _, name, quantity in found if quantity == "local_grad"} == set(expected)
    for name, grad in expected.items():
        assert_whole([found[0, name, "local_grad"][rank]], grad, name)


@ddp_and_fsdp
@pytest.mark.parametrize("kind", ["spike", "nonfinite"])
def test_planted_fault(folder, strategy, kind):
    alerts = npu_probe.load(folder / f"{strategy}-{kind}").alerts
    assert {(alert.kind, alert.parameter, alert.step) for alert in alerts} == {(kind, job.VICTIM, job.FAULTY_STEP)}


@ddp_and_fsdp
def test_local_gradients_tell_which_rank_made_a_nan(folder, strategy):
    alerts = npu_probe.load(folder / f"{strategy}-local").alerts
    assert {alert.rank: alert.inherited for alert in alerts} == {0: True, 1: False}


@needs_fsdp_mean
def test_runs_that_are_sharded_differently_compare(folder):
    assert npu_probe.compare(folder / "fsdp-all", folder / "ddp-all").verdict == "rounding"
    (culprit,) = npu_probe.compare(folder / "fsdp-spike", folder / "ddp-all").culprits
    assert (culprit.name, culprit.step) == (f"{job.VICTIM}:grad", job.FAULTY_STEP)


def test_ranks_checks_replicas_and_passes_no_shards(folder):
    codes = [invoke("ranks", folder / f"{name}-all").exit_code for name in ("ddp", "fsdp")]
    assert codes == [0, 2]
    done = invoke("ranks", folder / "unsynchronised-all", "--json")
    assert (
        done.exit_code,
        {each["cause"] for each in json.loads(done.output)["culprits"]} <= {"gradient", "scale"},
    ) == (1, True)
