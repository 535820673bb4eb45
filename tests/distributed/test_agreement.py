"""`npu-probe ranks`, and `nan` across ranks."""

import json

import pytest
from click.testing import CliRunner

from npu_probe.cli import main
from tests.distributed.conftest import launch
from tests.support import IS_OLDER_TORCH

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]
each_level = pytest.mark.parametrize("level", ["L0", "mix"])


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    return launch("faults_job.py", tmp_path_factory.mktemp("faults"))


def judge(*arguments):
    outcome = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    result = json.loads(outcome.output)
    assert outcome.exit_code == {"clean": 0, "inconclusive": 2}.get(result["verdict"], 1)
    return result


@each_level
@pytest.mark.parametrize("job", ["ddp", "by hand", "no optimizer"])
def test_healthy_data_parallel_job_is_clean(faults, job, level):
    assert judge("ranks", faults / f"{job}-{level}")["verdict"] == "clean"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tp"])
def test_shards_are_not_expected_to_be_equal(dumps, strategy):
    assert judge("ranks", dumps / f"{strategy}-mix-statistics")["verdict"] == "clean"


@each_level
def test_missing_all_reduce(faults, level):
    (culprit,) = judge("ranks", faults / f"missing-{level}")["culprits"]
    assert (culprit["name"], culprit["step"], culprit["cause"]) == ("2.weight", 1, "gradient")


@each_level
def test_clipping_on_one_rank(faults, level):
    first = judge("ranks", faults / f"clip-{level}")["culprits"][0]
    assert (first["step"], first["rank"], first["cause"]) == (2, 0, "scale")
    assert level == "L0" or "clip_grad_norm_" in first["code"]


def test_different_initial_weights_unless_ignored(faults):
    assert {culprit["cause"] for culprit in judge("ranks", faults / "init-mix")["culprits"]} == {"weight"}
    assert judge("ranks", faults / "init-mix", "--ignore", "*")["verdict"] == "clean"


@pytest.mark.skipif(IS_OLDER_TORCH, reason="it does not tell the reduction")
def test_collectives_that_do_not_match(faults):
    (culprit,) = judge("ranks", faults / "collective-mix")["culprits"]
    assert (culprit["step"], culprit["cause"]) == (1, "collective")
    assert "by max on rank 1" in culprit["detail"].lower()


def test_one_rank_is_no_pass(faults):
    assert judge("ranks", faults / "ddp-mix" / "rank0")["verdict"] == "inconclusive"


@each_level
def test_nan_is_followed_to_the_rank_that_made_it(faults, level):
    result = judge("nan", faults / f"nan-{level}")
    first = result["culprits"][0]
    assert (first["rank"], first["step"], first["module"]) == (1, 1, "1")
    if level == "mix":
        assert len(result["culprits"]) == 1
        assert any(name.startswith("rank 0: c10d.allreduce") for name in result["path"])
