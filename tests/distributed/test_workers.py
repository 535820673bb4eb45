"""Comparing ranks in worker processes."""

import contextlib
import os
import pty
import shutil
import subprocess
import sys

import pytest

import npu_probe
from npu_probe.analysis import workers
from tests.support import environment, run_script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["forward", "again"])
def test_workers_give_the_same_result(dumps, name, monkeypatch):
    pair = dumps / f"tp-mix-{name}", dumps / "tp-mix-statistics"
    expected = npu_probe.compare(*pair)
    monkeypatch.delattr(workers.Ranks, "compare")  # so this process cannot do their work
    assert npu_probe.compare(*pair, workers=2) == expected


def test_only_large_dumps_of_several_ranks_get_workers(dumps, monkeypatch):
    run = npu_probe.load(dumps / "tp-mix-statistics")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    assert workers.worker_count(run, run, 2) == 0
    monkeypatch.setattr(workers, "WORTHWHILE_BYTES", 1000)
    assert (workers.worker_count(run, run, 2), workers.worker_count(run, run, 1)) == (2, 0)
    with pytest.raises(npu_probe.ProbeError, match="workers"):
        npu_probe.compare(run, run, workers=0)


def test_an_unguarded_script_runs_once(dumps, tmp_path):
    source = "import sys, npu_probe; print(npu_probe.compare(*sys.argv[1:], workers=2).verdict)"
    assert run_script(tmp_path, source, dumps / "ddp-L0-again", dumps / "ddp-L0-statistics").stdout == "identical\n"


def test_damage_that_a_worker_finds_is_no_pass(dumps, tmp_path):
    copy = shutil.copytree(dumps / "ddp-L0-again", tmp_path / "copy")
    segment = copy / "rank1/records/00000.jsonl"
    segment.write_bytes(segment.read_bytes().replace(b'{"type":"source"', b'?"type":"source"', 1))
    assert npu_probe.compare(copy, dumps / "ddp-L0-statistics", workers=2).verdict == "inconclusive"


def test_the_progress_bar_shows_only_on_a_terminal(dumps):
    command = [sys.executable, "-m", "npu_probe", "compare", dumps / "ddp-L0-again", dumps / "ddp-L0-statistics"]
    assert subprocess.run(command, env=environment(), capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    done = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while part := os.read(screen, 4096):
            shown += part
    os.close(screen)
    assert b"100%" in shown
    assert b"Comparing" not in done.stdout
