import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import environment


def launch(job, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", str(Path(__file__).parent / job), str(folder)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        command, env=environment(GLOO_SOCKET_IFNAME=loopback), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture(scope="session")
def dumps(tmp_path_factory):
    """The folder that job.py has filled. The job itself asserts that recording changes no bit."""
    return launch("job.py", tmp_path_factory.mktemp("ranks"))
