"""A kill, a full disk and a spent budget leave a dump that opens."""

import signal
import subprocess
import sys
import time

import pytest

import npu_probe
from tests.storage.support import disk_bytes, read_saved, write_dump
from tests.support import environment, find, run_script

# Imports torch once, then forks a victim for each moment.
KILLED = """
    import os, signal, time
    import torch, npu_probe

    npu_probe.capture
    model = torch.nn.Linear(64, 64)

    def victim(folder):
        probe = npu_probe.capture(model, folder, task="tensor")
        log = os.open(folder + ".log", os.O_WRONLY | os.O_CREAT)
        while True:
            model(torch.randn(64, 64))
            os.write(log, b"%f\\n" % time.monotonic())
            probe.step()
            time.sleep(0.005)

    for delay in (0, 0.1, 0.25, 0.26, 0.51, 2.5):
        folder = f"after{delay}"
        if (child := os.fork()) == 0:
            victim(folder)
        while not os.path.exists(folder + "/rank0"):
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
"""


@pytest.mark.slow
def test_kill_at_any_moment_leaves_a_readable_incomplete_dump(tmp_path):
    run_script(tmp_path, KILLED)
    dumps = [path for path in tmp_path.glob("after*") if path.is_dir()]
    assert len(dumps) == 6
    for dump in dumps:
        run = npu_probe.load(dump)
        assert not run.complete
        assert ["incomplete" in warning for warning in run.warnings] == [True]
        assert run.steps == list(range(len(run.steps)))
        assert read_saved(run) == sum(len(record.inputs + record.outputs) for record in run.records())
    ended = [float(line) for line in (tmp_path / "after2.5.log").read_text().split()]
    old_enough = sum(moment < ended[-1] - 1.5 for moment in ended)
    assert len(find(npu_probe.load(tmp_path / "after2.5"), kind="module")) >= old_enough > 0


@pytest.mark.slow
def test_a_hung_run_has_its_open_step_on_disk(tmp_path):
    source = """if True:
        import sys, torch, npu_probe
        with npu_probe.capture("dump", task="tensor") as probe:
            torch.ones(3) + 1
            probe.step()
            torch.ones(3) * 7
            print("hanging", flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path, env=environment(), **pipes) as process:
        assert process.stdout.readline() == b"hanging\n"
        time.sleep(2)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    run = npu_probe.load(tmp_path / "dump")
    assert (run.complete, run.steps) == (False, [0, 1])
    assert find(run, "mul", step=1)[0].outputs[0].tensor().tolist() == [7, 7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_disk_that_refuses_writes_costs_one_warning(tmp_path, task):
    source = """
        import resource, sys, warnings
        import torch, npu_probe

        warnings.simplefilter("always")
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        model = torch.nn.Linear(8, 8)
        with npu_probe.capture(model, "dump", task=sys.argv[1]) as probe:
            for step in range(60):
                model(torch.randn(2 if step < 3 else 2000, 8))
                probe.step()
                probe.flush()
        print("finished")
    """
    done = run_script(tmp_path, source, task, PYTHONDONTWRITEBYTECODE=1)
    assert done.stdout == "finished\n"
    assert done.stderr.count("ProbeWarning") == 1
    assert "Traceback" not in done.stderr
    run = npu_probe.load(tmp_path / "dump")
    assert not run.complete
    assert ["File too large" in warning for warning in run.warnings] == [True]
    assert len(find(run, kind="module")) >= 3
    assert bool(read_saved(run)) == (task == "tensor")
    assert len(list(tmp_path.glob("dump/rank0/tensors/*"))) <= 3  # the half-written file is gone


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize("budget", [1, 60_000])
def test_a_spent_budget_costs_one_warning(tmp_path, task, budget):
    with pytest.warns(npu_probe.ProbeWarning, match="max_bytes") as caught:
        write_dump(tmp_path, steps=30, task=task, max_bytes=budget)
    assert len(caught) == 1
    run = npu_probe.load(tmp_path)
    assert not run.complete
    assert ["max_bytes" in warning for warning in run.warnings] == [True]
    assert disk_bytes(tmp_path) < budget + 2000  # the header and the note are always written
    assert bool(read_saved(run)) == (task == "tensor" and budget > 1)
