"""`npu-probe run` and `npu-probe doctor`."""

import signal
import subprocess
import sys
import sysconfig
import venv

import pytest

import npu_probe
from tests.support import environment

pytestmark = pytest.mark.slow
CLI = (sys.executable, "-m", "npu_probe")


def cli(folder, *arguments, **variables):
    command = [*CLI, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment(**variables), capture_output=True, text=True, timeout=600
    )


def test_run_needs_no_pth_file_and_keeps_the_users_sitecustomize(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # brings the libraries, not their .pth files
    (packages / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "job.py").write_text("import torch; torch.nn.ReLU()(torch.ones(2))")
    script = "bare/bin/python job.py & bare/bin/python job.py; wait; exit 7"
    done = cli(tmp_path, "run", "-o", "dump", "--level", "L0", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout.count("theirs"), done.stderr) == (7, 2, "")
    assert sorted(path.name for path in (tmp_path / "dump").iterdir()) == ["proc0", "rank0"]
    assert [record.op for record in npu_probe.load(tmp_path / "dump").records()] == ["ReLU", "ReLU"]
    again = cli(tmp_path, "run", "-o", "dump", "--", "true")
    assert again.returncode == 2 and "--overwrite" in again.stderr
    assert "already holds a dump" in cli(tmp_path, "doctor", NPU_PROBE="dump").stdout


def test_run_under_torchrun(tmp_path):
    (tmp_path / "probe.yaml").write_text("dump_path: dump\nlevel: L1")
    (tmp_path / "job.py").write_text("import torch; torch.nn.ReLU()(torch.ones(2))")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1")
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    done = cli(tmp_path, "run", "--config", "probe.yaml", "--", *torchrun, *rendezvous, "job.py")
    assert done.returncode == 0 and "npu_probe" not in done.stderr, done.stderr
    assert sorted(path.name for path in (tmp_path / "dump").iterdir()) == ["rank0", "rank1"]
    assert npu_probe.load(tmp_path / "dump").complete


def test_run_passes_on_signals(tmp_path):
    command = [*CLI, "run", "-o", "dump", "--", "sh", "-c", "trap 'exit 9' USR1; echo ready; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 9


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (("true",), 2, "No folder"),
        (("-o", "dump", "--task", "tensors", "true"), 2, "Did you mean 'tensor'"),
        (("--config", "absent.json", "true"), 2, "Cannot read"),
        (("-o", "dump", ""), 2, "The command is empty"),
        (("-o", "dump", "./absent"), 127, "cannot run ./absent"),
    ],
)
def test_run_refuses_bad_input(tmp_path, arguments, code, message):
    done = cli(tmp_path, "run", *arguments)
    assert done.returncode == code and message in done.stderr


def test_doctor_on_a_healthy_installation_writes_nothing(tmp_path):
    done = cli(tmp_path, "doctor", NPU_PROBE="dump")
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("C kernel (", "cpu (", "npu_probe.pth is in effect", f"records into {tmp_path / 'dump'}"):
        assert text in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "source", "message"),
    [
        ("torch", "raise OSError('no libtorch')", "OSError: no libtorch"),
        ("torch_npu", "import os; os._exit(3)", "ended with code 3"),
    ],
)
def test_doctor_survives_a_broken_library(tmp_path, module, source, message):
    (tmp_path / f"{module}.py").write_text(source)
    done = cli(tmp_path, "doctor", NPU_PROBE="absent.toml")
    (line,) = (line for line in done.stdout.splitlines() if line.startswith(f"{module} "))
    assert done.returncode == 1 and message in line
    assert "absent.toml would not attach. Cannot read" in done.stdout
