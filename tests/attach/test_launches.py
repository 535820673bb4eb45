"""Jobs that are launched twice, or restarted, under NPU_PROBE."""

import socket
import subprocess
import sys
import textwrap

import pytest

import npu_probe
from npu_probe.errors import DumpError
from tests.support import environment, find

pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_a_job_survives_a_restart_and_keeps_both_attempts(tmp_path):
    source = """
        import os, pathlib, time, torch

        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.environ["RANK"]
        torch.nn.ReLU()(torch.full((2,), 1.0 + attempt))
        pathlib.Path(f"called{rank}").touch()
        while attempt == 0:
            assert rank == "0" or not os.path.exists("called0"), "a transient fault"
            time.sleep(0.05)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(NPU_PROBE="dump"), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    first, last = npu_probe.load(tmp_path / "dump", attempt=0), npu_probe.load(tmp_path / "dump")
    assert [[call.outputs[0].max for call in find(run, "ReLU")] for run in (first, last)] == [[1, 1], [2, 2]]
    assert last.complete and "attempt0" in last.warnings[0]
    assert npu_probe.compare(tmp_path / "dump/attempt1", tmp_path / "dump/attempt0").verdict == "diverged"


def test_a_rank_that_an_earlier_launch_left_is_refused(tmp_path):
    source = """if True:
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if str(dist.get_rank()) in sys.argv[1]:
            torch.nn.ReLU()(torch.ones(2))
        dist.barrier()
        dist.destroy_process_group()
    """
    (tmp_path / "probe.yaml").write_text("dump_path: dump\noverwrite: true")
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo"}

    def job(calling_ranks):
        variables = [environment(RANK=rank, NPU_PROBE="probe.yaml", **launch) for rank in (0, 1)]
        ranks = [
            subprocess.Popen([sys.executable, "-c", source, calling_ranks], cwd=tmp_path, env=v) for v in variables
        ]
        assert [rank.wait(600) for rank in ranks] == [0, 0]

    job("01")
    assert npu_probe.load(tmp_path / "dump").complete
    job("0")
    with pytest.raises(DumpError, match="rank1 is not from the same run"):
        npu_probe.load(tmp_path / "dump")
