"""A Llama under two tensor-parallel plans, and Megatron-Core's GPT, in bfloat16 against one process in float32."""

import subprocess
import sys

import pytest

import npu_probe
from tests.monitoring.ranks import require
from tests.support import environment, find

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]  # one launch serves all
CASES = {  # the reference, and the module with the bug
    "torch": ("llama", "model.layers.1.self_attn"),
    "transformers": ("llama", "model.layers.1.self_attn"),
    "megatron_tensor": ("megatron", "decoder.layers.1.mlp.linear_fc2"),
    "megatron_pipeline": ("megatron", "decoder.layers.1.mlp.linear_fc2"),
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


@pytest.mark.parametrize("case", CASES)
def test_a_healthy_job_passes(folder, case):
    def elements(name):
        calls = find(npu_probe.load(folder / name), phase="optimizer", rank=0)
        return sum(value.content.size for call in calls for value in call.outputs)

    assert elements(case) < 0.75 * elements(CASES[case][0])  # it is really divided
    dumps = folder / case, folder / CASES[case][0]
    assert npu_probe.compare(*dumps).verdict == npu_probe.compare(*dumps[::-1]).verdict == "rounding"


@pytest.mark.parametrize("case", CASES)
def test_a_planted_bug_is_placed(folder, case):
    reference, module = CASES[case]
    first = npu_probe.compare(folder / f"{case}-bug", folder / reference).culprits[0]
    assert (first.module, first.phase) == (module, "forward")
    assert first.rank == 1 or case == "megatron_tensor"  # there an all-reduce has mixed the ranks
