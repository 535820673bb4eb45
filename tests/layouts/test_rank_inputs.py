"""Two gloo ranks that are given other tokens, samples or settings than one process."""

import subprocess
import sys

import pytest

import npu_probe
from tests.cases import parallel_inputs as cases
from tests.cases.token_layouts import language_model
from tests.support import environment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks' inputs")]  # one launch serves all


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    variables = environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", "tests.cases.parallel_inputs", str(folder)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


def one_pass(tmp_path, **options):
    return cases.record(language_model(), tmp_path / "one", "right", overwrite=True, **options)


def both_ways(*dumps, **options):
    return npu_probe.compare(*dumps, **options), npu_probe.compare(*dumps[::-1], **options)


def first(result):
    return [(each.module, each.cause, each.rank) for each in result.culprits[:1]]


@pytest.mark.parametrize(("job", "task"), [("healthy", "tensor"), ("by_step", "tensor"), ("tokens", "tokens")])
def test_a_job_that_decodes_passes_against_one_pass(folder, tmp_path, job, task):
    for result in both_ways(folder / job, one_pass(tmp_path, task=task)):
        assert result.passed, result


def test_a_fault_in_decode_is_placed_on_its_rank(folder, tmp_path):
    for result in both_ways(folder / "gross", one_pass(tmp_path)):
        assert first(result) == [(cases.SITE, "computation", 1)], result


def test_a_wrong_replica_in_decode_does_not_pass(folder, tmp_path):
    assert not any(result.passed for result in both_ways(folder / "replica", one_pass(tmp_path)))


def test_one_pass_follows_a_job_that_decodes(folder, tmp_path):
    healthy = npu_probe.compare(folder / "by_step", one_pass(tmp_path, follow=folder / "by_step"))
    assert (healthy.passed, healthy.followed) == (True, True), healthy
    assert npu_probe.compare(folder / "small", one_pass(tmp_path)).passed
    faulty = npu_probe.compare(folder / "small", one_pass(tmp_path, follow=folder / "small"))
    assert first(faulty) == [(cases.SITE, "computation", 1)], faulty


@pytest.mark.parametrize("rank", [0, 1])
def test_an_attribute_of_one_rank_is_found(folder, tmp_path, rank):
    for result in both_ways(folder / f"eps{rank}", one_pass(tmp_path)):
        assert first(result) == [(cases.NORM, "attribute", rank)], result


@pytest.mark.parametrize(
    ("job", "expected"), [("all_samples", []), ("lost_sample", [("", "input", 1)]), ("rate", [("", "argument", 1)])]
)
def test_a_rank_with_fewer_samples_or_another_rate_is_named(folder, tmp_path, job, expected):
    for result in both_ways(folder / job, cases.fit(cases.regression(), tmp_path / "one", cases.SAMPLES)):
        assert (first(result), result.passed) == (expected, not expected), result


@pytest.mark.parametrize(("job", "phases"), [("all_samples", []), ("doubled", ["backward"])])
def test_following_does_not_hide_a_factor_in_the_loss(folder, tmp_path, job, phases):
    follower = cases.fit(cases.regression(), tmp_path / "one", cases.SAMPLES, follow=folder / job)
    for result in both_ways(folder / job, follower):
        assert ([each.phase for each in result.culprits[:1]], result.passed) == (phases, not phases), result


def test_a_sequence_that_a_split_batch_lacks_is_a_gap(folder, tmp_path):
    one = cases.infer(tmp_path / "one", cases.IDS)
    assert npu_probe.compare(folder / "whole_batch", one).passed
    for result in both_ways(folder / "lost_sequence", one):
        assert result.verdict == "inconclusive", result
        assert "sequence 2" in result.gaps[0]


@pytest.mark.parametrize(("task", "verdict"), [("tensor", "identical"), ("statistics", "inconclusive")])
def test_exact_needs_the_bits_of_shards(folder, tmp_path, task, verdict):
    one = cases.fit(cases.regression(), tmp_path / "one", cases.SAMPLES, trains=False, task=task)
    assert npu_probe.compare(folder / f"gathered_{task}", one).passed
    for result in both_ways(folder / f"gathered_{task}", one, exact=True):
        assert result.verdict == verdict, result
