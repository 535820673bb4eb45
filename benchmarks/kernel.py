"""The speed of the Triton kernel on a device, as a share of that device's copy bandwidth.

    python -m benchmarks.kernel [--device cuda] [--megabytes 4 64 512] [--launches 16] [--rounds 7]

The copy bandwidth counts the bytes that a contiguous copy reads and those that it writes, and the kernel's counts the
tensor once. So at 50% a summary takes as long as a copy. The launches are replayed as a graph, which leaves out the
host's time; that is printed beside them. Each launch reads another tensor, up to 2 GB in all, to miss the cache.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from npu_probe.summary import fused
from npu_probe.summary.constants import constants_for
from npu_probe.summary.layout import Box

WIDTH = 2048
MOST_BYTES = 2 << 30


class Case(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    view: Callable = lambda x: x
    box: Box | None = None
    rows: bool = False


CASES = {
    "bfloat16": Case(),
    "float16": Case(torch.float16),
    "float32": Case(torch.float32),
    "int64": Case(torch.int64),
    "bfloat16, with masks": Case(view=lambda x: x.index_fill(1, torch.arange(0, WIDTH, 2, device=x.device), -1e9)),
    "bfloat16, heads swapped": Case(view=lambda x: x.view(len(x), -1, 128).transpose(0, 1)),
    "bfloat16, transposed": Case(view=lambda x: x.t()),
    "bfloat16, with rows": Case(rows=True),
    "bfloat16, a shard of columns": Case(box=Box((8 * WIDTH, 1), WIDTH)),
}


def seconds(function, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def device_seconds(calls, device, rounds):
    """For each of the calls. A device without graphs gets them one by one."""
    runtime = getattr(torch, device.type)

    def enqueue():
        for call in calls:
            call()

    enqueue()
    if graph_type := getattr(runtime, f"{device.type.upper()}Graph", None):
        graph = graph_type()
        with runtime.graph(graph):
            enqueue()
        enqueue = graph.replay

    def replays(count):
        for _ in range(count):
            enqueue()
        runtime.synchronize()

    count = 10 if graph_type else 1  # so that the wait itself weighs little
    runtime.synchronize()
    return seconds(lambda: replays(count), rounds) / (count * len(calls))


def measure(case, nbytes, device, options):
    shape = max(1, nbytes // (WIDTH * case.dtype.itemsize)), WIDTH
    count = max(1, min(options.launches, MOST_BYTES // nbytes))
    bases = [(10 * torch.randn(shape, device=device)).to(case.dtype) for _ in range(count)]
    copies = [functools.partial(torch.empty_like(base).copy_, base) for base in bases]
    copy = device_seconds(copies, device, options.rounds)

    tensors, constants = [case.view(base) for base in bases], constants_for(device)
    launch = fused.plan(tensors[0], case.box, case.rows)
    if launch is None:
        return "left to torch's operators"
    out = torch.empty(launch.nbytes, dtype=torch.uint8, device=device)
    calls = [functools.partial(launch.run, x, out, constants) for x in tensors]
    kernel = device_seconds(calls, device, options.rounds)
    enqueue = seconds(calls[0], options.rounds)
    finish = seconds(functools.partial(launch.finish, out.cpu().numpy()), options.rounds)
    return (
        f"{1e6 * kernel:10.1f} {bases[0].nbytes / kernel / 1e9:8.1f} {2 * bases[0].nbytes / copy / 1e9:10.1f}"
        f" {copy / (2 * kernel):6.0%} {1e6 * enqueue:11.0f} {1e6 * finish:10.0f}"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default=torch.accelerator.current_accelerator())
    parser.add_argument("--megabytes", type=float, nargs="+", default=[4, 64, 512])
    parser.add_argument("--launches", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(arguments)
    if options.device is None:
        sys.exit("This needs a CUDA device with Triton, or an NPU with triton-ascend.")
    device = torch.empty(0, device=options.device).device
    if device.index is not None:
        getattr(torch, device.type).set_device(device)
    if fault := fused.trial(device, constants_for(device)):
        sys.exit(f"The kernel cannot be used: {fault}.")
    print(f"{'':30}     MB  kernel us     GB/s  copy GB/s  share  enqueue us  finish us")
    for name, case in CASES.items():
        for megabytes in options.megabytes:
            print(f"{name:30} {megabytes:6g}", measure(case, int(megabytes * 2**20), device, options), flush=True)


if __name__ == "__main__":
    main()
