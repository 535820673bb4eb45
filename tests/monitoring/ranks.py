"""What the monitor's tests on two ranks share."""

import functools
import importlib.util
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import npu_probe
from npu_probe.storage.merging import Tables
from npu_probe.storage.metrics import NANS, NORM
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import sketch_vector
from tests.support import environment


def require(package):
    if importlib.util.find_spec(package) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{package} is missing: install the `test` extra")


def launch(module, *arguments, **variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", "-m", f"tests.monitoring.{module}", *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = environment(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME=loopback, **variables)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


def collectives():
    """How many this rank has taken part in."""
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


@functools.cache
def facts(folder):
    """What each rank of a job has saved."""
    return [torch.load(folder / f"facts{rank}.pt") for rank in range(2)]


@functools.cache
def merged(path):
    """By step, parameter and quantity: each replica's row, figures and sketch, as `show` and `export` get them."""
    run, found = npu_probe.load(path), {}
    for table in Tables(run, sketched=True).each(run.steps):
        for row, figures, sketch in zip(table.rows, table.figures, table.sketches, strict=True):
            found.setdefault((table.step, *row.metric[:2]), []).append((row, figures, sketch))
    return found


def assert_whole(copies, expected, what, rel=1e-4):
    """Unlike the norm, the sketch also shows that each part was put in its place."""
    whole = summarize(expected)
    for row, figures, sketch in copies:
        assert (row.partial, row.size, figures[NANS]) == (False, expected.numel(), whole.nan_count), what
        if whole.nan_count + whole.inf_count < expected.numel():
            assert figures[NORM] == pytest.approx(whole.norm, rel=rel), what
            assert np.linalg.norm(sketch - sketch_vector(whole)) <= rel * whole.norm, what


def split_parameters(path):
    """Those whose `exp_avg` is put together from both ranks."""
    rows = (row for (*_, quantity), copies in merged(path).items() for row, *_ in copies if quantity == "exp_avg")
    return {row.metric.subject for row in rows if len(set(row.ranks)) == 2}
