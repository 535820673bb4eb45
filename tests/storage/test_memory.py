"""Memory stays bounded while writing and reading."""

import gc
import os
import time
import tracemalloc

import pytest
import torch

import npu_probe
from npu_probe.storage.files import DumpFiles
from npu_probe.storage.format import StepStart, ValueLine
from npu_probe.storage.writer import Unfinished, Writer
from npu_probe.summary.batches import Batch, PendingSummary
from npu_probe.summary.model import Summary
from tests.storage.support import write_dump
from tests.support import find, run_script

pytestmark = pytest.mark.slow

MIB = 2**20


def peak_of(action):
    gc.collect()
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads the resident size from /proc")
def test_memory_is_flat_over_a_thousand_steps(tmp_path):
    source = """
        import gc, os, sys
        import torch, npu_probe

        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
        with npu_probe.capture(model, "dump", task="tensor", queue_bytes="2MiB") as probe:
            for step in range(1, 1001):
                model(torch.randn(64, 64)).sum().backward()
                probe.step()
                if step in (200, 1000):
                    probe.flush()
                    gc.collect()
                    pages = int(open("/proc/self/statm").read().split()[1])
                    print(pages * os.sysconf("SC_PAGESIZE"), len(gc.get_objects()))
    """
    early_bytes, early_objects, late_bytes, late_objects = map(int, run_script(tmp_path, source).stdout.split())
    assert late_bytes - early_bytes < 8 * MIB  # keeping one activation of each step would cost 12 MiB
    assert late_objects - early_objects < 400
    run = npu_probe.load(tmp_path / "dump")
    assert run.complete and len(run.steps) == 1000


@pytest.mark.parametrize("tensor_mib", [1, 6])
def test_a_slow_disk_holds_the_run_back(tmp_path, monkeypatch, tensor_mib):
    append = DumpFiles._append
    monkeypatch.setattr(DumpFiles, "_append", lambda *arguments: (time.sleep(0.02), append(*arguments)))
    tensor = torch.zeros(tensor_mib * MIB // 4)
    count = 36 // tensor_mib
    with npu_probe.capture(tmp_path, task="tensor", queue_bytes=4 * MIB) as probe:
        # Snapshots are bytearrays, which tracemalloc sees. It does not see torch's own memory.
        peak = peak_of(lambda: ([tensor.add_(1) for _ in range(count)], probe.flush()))
    assert tensor_mib * MIB < peak < (4 + tensor_mib) * MIB
    saved = [record.outputs[0].tensor()[0].item() for record in find(npu_probe.load(tmp_path), "add_")]
    assert saved == list(range(1, count + 1))


def test_summaries_that_wait_on_a_device_count_against_the_queue(tmp_path):
    (tmp_path / "run.json").touch()
    writer = Writer(tmp_path, max_bytes=MIB, queue_bytes=MIB)
    finished, waiting = [], []

    def finish(_):
        time.sleep(0.002)
        finished.append(None)
        return Summary()

    writer.put(StepStart(0))
    for number in range(200):
        pending = PendingSummary(Batch(torch.zeros(2**15, dtype=torch.uint8)), 2**15, finish)
        writer.put(Unfinished(ValueLine(number, (), "uint8", "npu:0"), pending, None))
        waiting.append(number + 1 - len(finished))
    writer.close()
    assert len(finished) == 200
    assert max(waiting) * 2**15 <= MIB


@pytest.mark.parametrize(
    "read",
    [lambda dump: sum(1 for _ in npu_probe.load(dump).records()), lambda dump: npu_probe.compare(dump, dump)],
    ids=["load", "compare"],
)
@pytest.mark.exhaustive
def test_reading_holds_one_step_at_a_time(tmp_path, read):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
    short, long = (write_dump(tmp_path / str(steps), steps, model) for steps in (3, 24))
    read(short)  # imports and caches
    assert peak_of(lambda: read(long)) < 2 * peak_of(lambda: read(short))
