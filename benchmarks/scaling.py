"""The native kernel's bandwidth, growth with layers and steps, and the cost of a summary on a device.

python -m benchmarks.scaling
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import npu_probe
from benchmarks.overhead import WORKLOADS, llama, training
from npu_probe.summary.measure import summarize


def median_seconds(action, repeats=9):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def bandwidth():
    data = torch.randn(64 * 2**20)
    ours, theirs = (data.nbytes / median_seconds(action) / 1e9 for action in (lambda: summarize(data), data.sum))
    print(f"256 MB of float32: summary {ours:.1f} GB/s, torch.sum {theirs:.1f} GB/s, ratio {ours / theirs:.2f}")


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def one_size(layers, steps):
    """Runs in a process of its own, so that its memory is its own."""
    model, run = training(llama(256, 64, 128, layers), batch=(2, 16))
    plain = median_seconds(run, 5)
    with tempfile.TemporaryDirectory() as folder:
        with npu_probe.capture(model, Path(folder) / "warm-up"):
            run()
        before, start = resident_megabytes(), time.perf_counter()
        with npu_probe.capture(model, Path(folder) / "dump") as probe:
            for _ in range(steps):
                run()
                probe.step()
            growth = resident_megabytes() - before
        seconds = time.perf_counter() - start - plain * steps
        dump = npu_probe.load(Path(folder) / "dump")
        records = steps * len(list(dump.records(step=0)))
        size = sum(path.stat().st_size for path in dump.path.rglob("*") if path.is_file())
    return {"records": records, "microseconds": seconds / records * 1e6, "bytes": size / records, "growth": growth}


def growth():
    print(f"{'layers':>7}{'steps':>7}{'records':>10}{'us/record':>11}{'B/record':>10}{'MB grown':>10}")
    for layers, steps in ((4, 20), (40, 20), (4, 200)):
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.scaling", str(layers), str(steps)]
        found = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        figures = f"{found['records']:10,}{found['microseconds']:11.0f}{found['bytes']:10.0f}{found['growth']:10.1f}"
        print(f"{layers:7}{steps:7}{figures}", flush=True)


def launches():
    """Counted on the stand-in device, which runs the operators that a real one would."""
    from tests import fake_npu
    from tests.recording import device_cost

    fake_npu.install()
    model, run = WORKLOADS["train"]("npu")
    for path, taking in (("operators", contextlib.nullcontext), ("Triton", device_cost.counting_triton)):
        for level in ("L0", "mix"):
            with tempfile.TemporaryDirectory() as folder, taking():
                own, added = device_cost.added_launches(folder, model, run, level=level)
            print(f"train at {level}, by {path}: {own} launches of its own, {added} added")
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        print(f"scratch memory by operators, {dtype}: {device_cost.most_scratch(dtype) / 1e6:.0f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) == 3:
        print(json.dumps(one_size(int(sys.argv[1]), int(sys.argv[2]))))
    else:
        bandwidth()
        growth()
        launches()
