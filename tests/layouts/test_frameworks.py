"""A Llama under two tensor-parallel plans, and Megatron-Core's GPT, in bfloat16 against one process."""

import subprocess
import sys

import pytest

import npu_probe
from tests.monitoring.ranks import require
from tests.support import environment, find

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]  # one launch serves all
BUGS = {
    "torch": "model.layers.1.self_attn",
    "transformers": "model.layers.1.self_attn",
    "tensor": "module.module.decoder.layers.1.mlp.linear_fc2",
    "pipeline": "module.module.decoder.layers.1.mlp.linear_fc2",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require("megatron")
    folder = tmp_path_factory.mktemp("frameworks")
    variables = environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-m", "tests.cases.parallel_frameworks", str(folder)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.mark.parametrize("case", [*BUGS, "interleaved"])
def test_a_healthy_job_passes(folder, case):
    def elements(dump):
        calls = find(npu_probe.load(dump), phase="optimizer", rank=0, step=0)
        return sum(value.content.size for call in calls for value in call.outputs)

    dumps = folder / case, folder / f"{case}-alone"
    assert elements(dumps[0]) < 0.75 * elements(dumps[1])  # it is really divided
    for result in npu_probe.compare(*dumps), npu_probe.compare(*dumps[::-1]):
        assert result.passed, result


@pytest.mark.parametrize("case", BUGS)
def test_a_planted_bug_is_placed(folder, case):
    first = npu_probe.compare(folder / f"{case}-bug", folder / f"{case}-alone").culprits[0]
    assert (first.module, first.phase) == (BUGS[case], "forward")
    assert first.rank == 1 or case == "tensor"  # there an all-reduce has mixed the ranks


@pytest.mark.parametrize("case", ["transformers", "tensor"])
def test_one_process_follows_the_job(folder, case):
    result = npu_probe.compare(folder / case, folder / f"{case}-follower")
    assert (result.passed, result.followed) == (True, True), result


@pytest.mark.parametrize(
    ("case", "gap"), [("distributed", "updates were not compared"), ("experts", "expert parallel")]
)
def test_what_is_not_merged_is_a_gap(folder, case, gap):
    result = npu_probe.compare(folder / case, folder / f"{case}-alone")
    assert result.verdict == "inconclusive", result
    assert any(gap in each for each in result.gaps)
