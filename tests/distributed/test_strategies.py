"""DDP, FSDP2 and tensor parallel, on two gloo ranks."""

import numpy as np
import pytest

import npu_probe
from npu_probe.recording.sources.collectives import UNKNOWN_REDUCTION
from npu_probe.storage.format import Shard
from npu_probe.summary.model import sketch_vector
from tests.support import IS_OLDER_TORCH, find

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]

each_strategy = pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tp"])
each_level = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


@each_strategy
@each_level
def test_equal_jobs_are_whole_and_identical(dumps, strategy, level):
    first, *others = (
        npu_probe.load(dumps / f"{strategy}-{level}-{name}") for name in ("statistics", "tensor", "again")
    )
    for run in (first, *others):
        assert (run.complete, run.ranks) == (True, [0, 1])
        assert set(run.warnings) <= ({UNKNOWN_REDUCTION} if IS_OLDER_TORCH else set())
        if IS_OLDER_TORCH and level == "L0":  # autograd sums gradients in place, which only the mode sees
            continue
        assert not [record.name for record in run.records() for value in record.inputs if value.unseen_write]
    for other in others:
        result = npu_probe.compare(other, first)
        assert result.verdict == "identical", result


@each_strategy
@each_level
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_bug_on_one_rank_is_the_only_culprit(dumps, strategy, level, phase):
    result = npu_probe.compare(dumps / f"{strategy}-{level}-{phase}", dumps / f"{strategy}-{level}-statistics")
    assert [(c.rank, c.module, c.step, c.phase) for c in result.culprits] == [(1, "blocks.1.act", 0, phase)]
    assert any("on rank 0" in note for note in result.notes)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_hook_that_doubles_a_sharded_gradient_is_blamed_on_its_module(dumps, level):
    result = npu_probe.compare(dumps / f"fsdp-{level}-gradient", dumps / f"fsdp-{level}-statistics")
    assert result.verdict == "diverged"
    assert (result.culprits[0].module, result.culprits[0].step) == ("blocks.1.up", 0), result.culprits


def test_bugs_on_two_ranks_come_in_the_order_in_which_they_arise(dumps):
    result = npu_probe.compare(dumps / "two-bugs", dumps / "ddp-mix-statistics")
    assert [(c.rank, c.module) for c in result.culprits] == [(1, "blocks.0.act"), (0, "blocks.1.act")]


@each_strategy
def test_a_healthy_job_in_bfloat16_is_rounding(dumps, strategy):
    assert npu_probe.compare(dumps / f"{strategy}-autocast", dumps / f"{strategy}-mix-statistics").verdict == "rounding"


@each_strategy
@pytest.mark.parametrize("name", ["statistics", "again"], ids=["model given", "no model"])
def test_names_have_no_wrappers(dumps, strategy, name):
    modules = {r.module: r.op for r in find(npu_probe.load(dumps / f"{strategy}-L0-{name}"), phase="forward")}
    inside = {"": "Block", ".up": "Linear", ".act": "Activation", ".down": "Linear"}
    blocks = {f"blocks.{number}{path}": op for number in (0, 1) for path, op in inside.items()}
    assert modules == {"": "Model", "blocks": "Sequential", "head": "Linear", **blocks}


@each_strategy
def test_ranks_agree_on_their_collectives(dumps, strategy):
    run = npu_probe.load(dumps / f"{strategy}-mix-statistics")
    first, second = ([r for r in run.records(rank=rank) if r.collective] for rank in (0, 1))
    assert first
    assert [(r.op, r.collective) for r in first] == [(r.op, r.collective) for r in second]
    assert len({r.collective for r in first}) == len(first)
    assert all(v.status == "measured" for r in first + second for v in r.outputs)


@each_strategy
def test_one_rank_can_be_recorded_alone(dumps, strategy):
    run = npu_probe.load(dumps / f"{strategy}-alone")
    assert (run.ranks, run.complete) == ([0], True)
    assert npu_probe.compare(run, dumps / f"{strategy}-mix-statistics" / "rank0").verdict == "identical"


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_parameters_and_gradients_carry_their_shards(dumps, level):
    def values(strategy, module, phase):
        run = npu_probe.load(dumps / f"{strategy}-{level}-statistics")
        (record,) = find(run, kind="module", module=module, phase=phase, step=0, rank=1)
        return {value.path: value for value in record.inputs + record.outputs}

    assert values("tp", "blocks.0.up", "forward")["weight"].shard == Shard("box", (12, 7), (6, 0), (0, 1))
    assert values("tp", "blocks.0.down", "backward")["weight"].shard == Shard("box", (7, 12), (0, 6), (0, 1))
    assert values("tp", "blocks.0.down", "forward")["output"].status == "measured"
    gradient = values("fsdp", "", "backward")["head.weight.grad"]
    assert (gradient.shape, gradient.shard) == ((1, 7), Shard("box", (3, 7), (2, 0), (0, 1)))


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_placements(dumps, level):
    run = npu_probe.load(dumps / f"placements-{level}")
    first, second = ([r.inputs[0] for r in find(run, kind="module", rank=rank)] for rank in (0, 1))
    assert [(v.shape, v.shard and (v.shard.kind, v.shard.offsets)) for v in second] == [
        ((3, 5), ("box", (4, 0))),
        ((7, 2), ("box", (0, 3))),
        ((7, 5), ("replicated", ())),
        ((7, 5), ("partial", ())),
        ((7, 5), None),
    ]
    assert not [r for r in run.records() if r.collective]
    whole = sketch_vector(first[4].content.summary)
    for index in (0, 1):
        parts = (sketch_vector(values[index].content.summary) for values in (first, second))
        assert np.allclose(sum(parts), whole, atol=1e-4)


def test_the_dataflow_goes_through_the_buffers_of_fsdp(dumps):
    records = list(npu_probe.load(dumps / "fsdp-mix-statistics").records(rank=0, step=0))
    readers = [r for r in records if r.kind == "module" or r.collective or r.op.startswith("fsdp.")]
    assert {value.status for r in readers for value in r.inputs + r.outputs} <= {"measured", "view", "destination"}
    assert {r.phase for r in records if r.collective and "reduce_scatter" in r.op} == {"backward"}
    gradients = [value for r in readers for value in r.outputs if value.path.endswith(".grad")]
    assert gradients and all(value.content.producer.outputs[0].shape == value.shape for value in gradients)
