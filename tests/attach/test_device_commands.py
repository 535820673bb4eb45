"""The commands for the first day on a device: on the stand-in, and on a real one if there is any."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import fake_npu  # noqa: F401 (it skips these tests where torch cannot host it)
from tests.ascend.real_torchair import wheel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STAND_IN = "from tests import fake_npu; log = fake_npu.install()"
LABELS = ["device", "summary path", "summaries", "eager", "graph", "following", "overhead"]


def run(folder, *arguments, setup=None):
    """With `setup`, the process that does the work runs that code first."""
    if setup is not None:
        (folder / "sitecustomize.py").write_text(
            f"import sys\nif {{'npu_probe.device_checkup', '--child'}} & set(sys.orig_argv): {setup}"
        )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=variables, capture_output=True, text=True)


def with_graphs():
    return f"from tests.ascend.replaying_graph import install; install({str(wheel())!r})"


def findings(done):
    return {line[:13].strip(): line[14:] for line in done.stdout.splitlines() if line[:13].strip() in LABELS}


def test_doctor_on_the_stand_in(tmp_path):
    done = run(tmp_path, "npu_probe", "doctor", "--device", setup=with_graphs())
    found = findings(done)
    assert done.returncode == 0 and list(found) == LABELS, done.stdout
    assert "npu:0 (Ascend910B4)" in found["device"] and "Triton is not installed" in found["summary path"]
    assert "blocks.2.mlp.1" in found["following"] and "at mix" in found["overhead"]


def test_doctor_reports_wrong_summaries_and_a_crash(tmp_path):
    setup = (
        f"{STAND_IN}; import os; log.intercept = lambda op, args, kwargs: os._exit(3) if 'embedding' in str(op) else"
        " op(*args, **kwargs) * 2 if 'amax' in str(op) else op(*args, **kwargs)"
    )
    done = run(tmp_path, "npu_probe", "doctor", "--device", "npu:1", setup=setup)
    found = findings(done)
    assert done.returncode == 1 and "npu:1" in found["device"], done.stdout
    assert "PROBLEM" in found["summaries"] and "the device gives max" in found["summaries"]
    assert "ended with code 3" in found["eager"] and found["overhead"] == "PROBLEM: not checked"


def test_doctor_names_a_device_that_is_not_there(tmp_path):
    done = run(tmp_path, "npu_probe", "doctor", "--device", "npu:99")
    assert done.returncode == 1 and "no device 'npu:99'" in findings(done)["device"]


@pytest.mark.exhaustive
def test_the_overhead_benchmark_on_the_stand_in(tmp_path):
    child = "--child", "npu_probe", "train", "L0 statistics", "npu", "1"
    done = run(tmp_path, "benchmarks.overhead", *child, setup=STAND_IN)
    assert done.returncode == 0 and '"ratio"' in done.stdout, done.stderr


@pytest.mark.accelerator
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an NPU or a CUDA device")
def test_doctor_on_a_real_device(tmp_path):
    done = run(tmp_path, "npu_probe", "doctor", "--device")
    assert done.returncode == 0 and list(findings(done)) == LABELS, done.stdout
