"""Rank 0 contributes ones, and rank 1 twos."""

import pytest

import npu_probe
from tests.support import IS_OLDER_TORCH, find, only

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


@pytest.mark.parametrize("step", range(5), ids=["blocking", "async", "functional", "future", "never waited"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_result_is_the_true_sum_though_one_rank_is_late(dumps, step, rank):
    run = npu_probe.load(dumps / "late")
    (record,) = [r for r in run.records(step, rank) if r.collective]
    assert record.inputs[0].tensor().tolist() == [rank + 1.0] * 4
    assert record.outputs[0].tensor().tolist() == [3.0] * 4
    assert (record.outputs[0].mean, record.collective.ranks, record.arguments["reduce_op"]) == (
        3.0,
        (0, 1),
        None if IS_OLDER_TORCH and record.op.startswith("c10d.") else "sum",
    )
    if step < 3:
        read = only(run, "aten.mul", step=step, rank=rank).inputs[0]
        assert (read.producer, read.unseen_write) == (record.name, False)


def test_every_kind_of_collective(dumps):
    run = npu_probe.load(dumps / "kinds")
    first, second = ([r for r in run.records(rank=rank) if r.collective] for rank in (0, 1))
    assert [(r.op.split(".")[1], [v.tensor().tolist() for v in r.outputs]) for r in first] == [
        ("broadcast_", [[2.0] * 4]),
        ("allgather_", [[1.0] * 4, [2.0] * 4]),
        ("_allgather_base_", [[1.0, 2.0]]),
        ("_reduce_scatter_base_", [[3.0, 3.0]]),
        ("alltoall_base_", [[1.0, 2.0]]),
        ("reduce_", [[3.0] * 4]),
        ("recv_", [[2.0] * 4]),
        ("barrier", []),
        ("allreduce_", [[2.0] * 4]),
    ]
    assert all(value.written for record in first for value in record.outputs)
    assert [r.collective for r in first] == [r.collective for r in second]
    assert first[6].collective.ranks == (1, 0)
    assert (first[0].inputs[0].status, second[0].inputs[0].status) == ("destination", "measured")
    assert npu_probe.compare(run, run).verdict == "identical"


def test_steps_that_are_not_selected_count_in_the_sequence(dumps):
    before = [r for r in npu_probe.load(dumps / "late").records(rank=0) if r.collective][-1]
    after = next(r for r in npu_probe.load(dumps / "kinds").records(rank=0) if r.collective)
    assert after.collective.sequence == before.collective.sequence + 3


def test_collectives_that_nobody_waits_for_are_measured_and_released(dumps):
    """The job has seen their memory freed during the capture."""
    records = find(npu_probe.load(dumps / "abandoned"), "allreduce_")
    assert [record.outputs[0].mean for record in records] == [3.0] * 10


def test_a_result_in_flight_at_the_end_is_reported(dumps):
    run = npu_probe.load(dumps / "in_flight")
    assert only(run, "allreduce_").outputs[0].mean is None
    assert any("in flight" in warning for warning in run.warnings)
    result = npu_probe.compare(run, run)
    assert result.verdict == "inconclusive"
    assert "had not arrived" in " ".join(result.gaps)
