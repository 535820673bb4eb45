"""Jobs of two to four gloo ranks against one process and against each other, with no map or other hint."""

import shutil

import pytest

import npu_probe
from npu_probe.errors import ConfigError
from tests.cases import mutants, parallel
from tests.cases.parallel import LAYOUTS, Job
from tests.support import FSDP_SUMS, IS_OLDER_TORCH

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("merged ranks")]  # one launch serves all
TASKS = ("statistics", "tensor")
DECLARED = ("dtensor", "fsdp", "pipeline3")  # these need no tensors
HEALTHY = [
    *(Job(layout) for layout in LAYOUTS if layout != "single"),
    *(Job(layout, level="mix") for layout in ("dtensor", "megatron", "fsdp_split")),
    *(Job(layout, dtype="bfloat16") for layout in ("ddp3", "fsdp_dtensor", "pipeline_megatron")),
    *(Job(layout, is_gated=True) for layout in ("megatron", "megatron4")),
    *(Job(layout, task="statistics") for layout in DECLARED),
    Job("pipeline3", micro_batches=2),
]
UNDECLARED = [
    *(Job(layout, task="statistics") for layout in ("megatron", "fsdp_split")),
    Job("ddp_megatron", task="statistics", dtype="bfloat16"),
    Job("megatron", task="statistics", is_gated=True),
]
# With the first culprit's module, phase and cause, and its rank where one stands out.
BUGS = {
    **{
        Job(layout, bug, site, task, steps=1): (site, *answer)
        for task in TASKS
        for layout, bug, site, *answer in [
            ("dtensor", "shard", "blocks.1.up", "forward", "weight", 1),
            ("dtensor", "swapped", "blocks.1.up", "forward", "weight", None),
            ("megatron", "bias", "blocks.1.down", "forward", "computation", None),
            ("megatron", "reduce", "blocks.0.down", "forward", "computation", None),
            ("megatron", "grad", "blocks.1.up", "backward", "collective", None),
            ("fsdp", "shard", "blocks.1.up", "forward", "weight", 1),
            ("fsdp_split", "sum", "blocks.1.up", "backward", "scale", None),
            ("sequence", "unsynced", "blocks.1.norm", "optimizer", "gradient", None),
            ("ddp", "sampler", "", "forward", "input", 1),
            ("pipeline3", "transit", "", "forward", "order", 1),
        ]
    },
    Job("megatron4", "swapped", "blocks.1.up", steps=1): ("blocks.1.up", "forward", "weight", None),
    Job("ddp_megatron", "grad", "blocks.1.up", steps=1): ("blocks.1.up", "backward", "collective", None),
    Job("pipeline_megatron", "bias", "blocks.2.down", steps=1): ("blocks.2.down", "forward", "computation", 2),
    Job("pipeline_ddp", "unsynced", "blocks.0.up", steps=1): ("blocks.0.up", "optimizer", "gradient", None),
}
PLACES = [("ddp3", 2), ("megatron", 1), ("fsdp_dtensor", 2), ("sequence", 1), ("pipeline", 0)]
MUTANTS = [
    Job(layout, fault, site, dtype="bfloat16", rank=None if fault == "missing_gradient" else rank, steps=1)
    for number, fault in enumerate(mutants.GROSS)
    for layout, rank in [PLACES[number % len(PLACES)]]
    for site in ["blocks.1.up.weight" if fault.startswith("update") else "blocks.1.up"]
]
SMALL = [
    Job(layout, "noise_3%", "blocks.1.up", dtype="bfloat16", rank=1, steps=1) for layout in ("ddp", "pipeline_megatron")
]
ONE_REPLICA = Job("megatron", "scale_1%", "blocks.1.norm", dtype="bfloat16", rank=1, steps=1)
OPERATORS = Job("ddp", level="L1", steps=1)
IN_TURN = [
    Job("fsdp_split", task="statistics"),
    Job("pipeline_ddp", micro_batches=2),
    Job("ddp_sequence"),
    Job("fsdp_split", "sum", "blocks.1.up", "statistics", steps=1),
]
each = {"ids": lambda job: job.name}


def in_turn(job):
    return job.reference._replace(micro_batches=job.micro_batches * LAYOUTS[job.layout].data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    jobs = [*HEALTHY, *UNDECLARED, *BUGS, *MUTANTS, *SMALL, ONE_REPLICA, OPERATORS, *IN_TURN, *map(in_turn, IN_TURN)]
    return parallel.record_apart(jobs, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(autouse=True)
def _limits_of_an_older_torch(request):
    if (FSDP_SUMS and "fsdp" in request.node.name) or (IS_OLDER_TORCH and "fsdp4" in request.node.name):
        pytest.skip("docs/reference/status.md lists this limit of FSDP2")


def both_ways(folder, job, other=None):
    dumps = folder / job.name, folder / (other or job.reference).name
    return npu_probe.compare(*dumps), npu_probe.compare(*dumps[::-1])


@pytest.mark.parametrize("job", HEALTHY, **each)
def test_a_healthy_job_passes_against_one_process(folder, job):
    for result in both_ways(folder, job):
        assert result.passed, result
        assert job.task == "statistics" or result.coverage.judged == result.coverage.total
        assert any("ranks were merged" in note for note in result.notes)


@pytest.mark.parametrize("job", UNDECLARED, **each)
def test_statistics_of_undeclared_shards_neither_pass_nor_blame(folder, job):
    for result in both_ways(folder, job):
        assert result.verdict == "inconclusive", result
        assert "--task tensor" in result.gaps[0]


@pytest.mark.parametrize("job", BUGS, **each)
def test_a_bug_is_placed_whichever_run_is_the_target(folder, job):
    *place, rank = BUGS[job]
    for result in both_ways(folder, job):
        first = result.culprits[0]
        assert [first.module, first.phase, first.cause] == place, result
        assert rank in (None, first.rank), result


@pytest.mark.parametrize("job", MUTANTS, **each)
def test_a_gross_fault_is_placed_on_its_rank(folder, job):
    for result in both_ways(folder, job):
        assert mutants.outcome(mutants.Mutant(None, job.bug, job.site), result) == "found", result
        assert job.rank in (None, result.culprits[0].rank), result


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (Job("megatron"), Job("megatron4")),
        (Job("megatron", is_gated=True), Job("megatron4", is_gated=True)),
        (Job("ddp"), Job("ddp3")),
        (Job("ddp"), Job("megatron")),
        (Job("ddp"), Job("fsdp_split")),
        (Job("ddp"), Job("pipeline")),
        (Job("sequence"), Job("megatron")),
        (Job("ddp_megatron"), Job("dtensor")),
        (Job("pipeline_megatron"), Job("fsdp4")),
    ],
    **each,
)
def test_any_layout_passes_against_any_other(folder, mine, theirs):
    for result in both_ways(folder, mine, theirs):
        assert result.passed, result


@pytest.mark.parametrize("theirs", ["megatron3", "ddp", "pipeline"])
@pytest.mark.parametrize(("bug", "site"), [("grad", "blocks.1.up"), ("bias", "blocks.1.down")])
def test_a_bug_is_placed_against_another_job(folder, theirs, bug, site):
    result = npu_probe.compare(folder / Job("megatron", bug, site, steps=1).name, folder / Job(theirs).name, steps=0)
    assert result.culprits[0].module == site, result


@pytest.mark.parametrize("job", IN_TURN, **each)
def test_ranks_stand_against_the_micro_batches_of_one_process(folder, job):
    """Their sketches then pair as they are, so statistics are enough."""
    for result in both_ways(folder, job, in_turn(job)):
        assert [culprit.module for culprit in result.culprits[:1]] == [job.site] * bool(job.bug), result
        assert result.passed or job.bug, result


def test_one_process_follows_the_ranks_as_its_micro_batches(folder, tmp_path):
    job = SMALL[0]
    follower = parallel.record(in_turn(job), tmp_path / "follower", follow=folder / job.name)
    assert [(c.module, c.rank) for c in npu_probe.compare(folder / job.name, follower).culprits] == [(job.site, 1)]


def test_replicas_must_agree_more_closely_than_the_runs(folder):
    for result in both_ways(folder, ONE_REPLICA):
        assert [(c.module, c.rank) for c in result.culprits] == [("blocks.1.norm", 1)], result
        assert "Replicas disagree" in result.culprits[0].detail


def followed(folder, job, tmp_path):
    follower = parallel.record(job.reference, tmp_path / "follower", follow=folder / job.name)
    result = npu_probe.compare(folder / job.name, follower)
    assert result.followed
    return result


@pytest.mark.parametrize(
    "job",
    [
        job
        for job in HEALTHY
        if job.task == "tensor"
        and (
            job.dtype != "float32"
            or job.is_gated
            or job.layout in ("ddp_dealt", "ddp_sequence")
            or job.micro_batches > 1
        )
    ],
    **each,
)
def test_one_process_follows_a_healthy_job(folder, tmp_path, job):
    result = followed(folder, job, tmp_path)
    assert result.passed, result
    assert result.resolution.typical < 0.02


@pytest.mark.parametrize("job", SMALL, **each)
def test_following_finds_a_fault_that_two_free_runs_miss(folder, tmp_path, job):
    assert both_ways(folder, job)[0].passed
    assert [(c.module, c.rank) for c in followed(folder, job, tmp_path).culprits] == [(job.site, job.rank)]


def test_equal_layouts_are_still_compared_rank_by_rank(folder):
    result = npu_probe.compare(*[folder / Job("megatron", level="mix").name] * 2)
    assert result.verdict == "identical"
    assert not any("merged" in note for note in result.notes)


def test_operators_alone_cannot_be_merged(folder):
    for result in both_ways(folder, OPERATORS):
        assert result.verdict == "inconclusive"
        assert any("--level L0" in gap for gap in result.gaps)


@pytest.mark.parametrize("lost", ["rank1", "rank1/tensors", "rank1/records"])
def test_a_job_that_lacks_part_of_a_rank_does_not_pass(folder, tmp_path, lost):
    job = Job("fsdp")
    shutil.rmtree(shutil.copytree(folder / job.name, tmp_path / "job") / lost)
    assert not npu_probe.compare(tmp_path / "job", folder / job.reference.name).passed


def test_noise_must_be_one_process(folder):
    job = Job("ddp")
    with pytest.raises(ConfigError, match="one process"):
        npu_probe.compare(folder / job.name, folder / job.reference.name, noise=folder / Job("ddp3").name)
