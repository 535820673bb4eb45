"""The time that recording adds to a run, as a share of what another commit adds, with msprobe and an empty mode beside.

    python -m benchmarks.added_time [--against cabcb8e] [--rounds 11] [--clock cpu] [--no-msprobe]

The workloads and settings are those of `benchmarks.overhead`. Each version has a process of its own, and the two take
turns, so that a slow moment of the machine meets both. In each turn a plain run precedes the recorded one, and the
figures are medians of their differences. `--clock cpu` counts the CPU time of all threads, for a machine that is busy.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import overhead

ROOT = Path(__file__).parent.parent
SETTINGS = ("L0 statistics", "mix statistics", "mix tensor")
EMPTY = "empty mode"
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def empty_mode():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Empty(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func._op(*args, **kwargs or {})

    return Empty()


def serve(tree, workload, clock):
    """Runs in a child. For each setting that it reads, it prints the seconds of a plain run and of a recorded one."""
    sys.path.insert(0, tree)
    import torch

    import npu_probe

    assert Path(npu_probe.__file__).is_relative_to(tree), npu_probe.__file__
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, run = overhead.WORKLOADS[workload]()

    def timed(context):
        start = clock()
        with context():
            run()
        seconds = clock() - start
        shutil.rmtree(folder, ignore_errors=True)
        return seconds

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "dump"
        contexts = {name: overhead.npu_probe_tool(model, folder, overhead.SETTINGS[name]) for name in SETTINGS}
        contexts[EMPTY] = empty_mode
        for line in sys.stdin:
            context = contexts[line.strip()]
            # A virtual machine may hand idle pages back to its host, and a run that meets them takes up to three times
            # as long. So the saving of tensors is timed soon after an untimed one, as in a long run.
            if "tensor" in line:
                timed(context)
            print(timed(contextlib.nullcontext), timed(context), flush=True)


class Version:
    """A child process that runs one workload with the npu_probe of one tree."""

    def __init__(self, tree, workload, clock):
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.added_time", "--clock", clock]
        self._child = subprocess.Popen(
            [*command, "--serve", tree, workload],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._times = {}

    def take_turn(self, setting):
        print(setting, file=self._child.stdin, flush=True)
        plain, recorded = map(float, self._child.stdout.readline().split())
        self._times.setdefault(setting, []).append((plain, recorded))

    def medians(self, setting):
        """The seconds of the plain run, and those added to it. The first turn warms up."""
        times = self._times[setting][1:]
        return statistics.median(plain for plain, _ in times), statistics.median(b - a for a, b in times)

    def close(self):
        self._child.communicate()


def check_out(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)


def compare(other_tree, workload, options):
    ours, other = (Version(tree, workload, options.clock) for tree in (ROOT, other_tree))
    # One setting after the other: a run finds the memory as the one before left it, which must be alike for both.
    for setting in options.settings:
        for _ in range(options.rounds + 1):
            other.take_turn(setting)
            ours.take_turn(setting)
    for _ in range(options.rounds + 1):
        ours.take_turn(EMPTY)
    ours.close()
    other.close()
    for setting in options.settings:
        (plain, added), (other_plain, other_added) = ours.medians(setting), other.medians(setting)
        row = f"{workload:9}{setting:16}{plain * 1e3:9.0f}{added * 1e3:9.0f}{1 + added / plain:7.2f}"
        row += f"{other_added * 1e3:12.0f}{1 + other_added / other_plain:7.2f}{added / other_added:7.2f}"
        if options.msprobe:
            child = "--child", "msprobe", workload, setting, "cpu", 2
            peer = overhead.run_child("benchmarks.overhead", "msprobe", *child)
            row += f"{peer['ratio']:9.2f}"
        print(row, flush=True)
    plain, added = ours.medians(EMPTY)
    print(f"{workload:9}{EMPTY:16}{plain * 1e3:9.0f}{added * 1e3:9.0f}{1 + added / plain:7.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="cabcb8e", help="a commit, or a folder in which one is built")
    parser.add_argument("--workloads", default="train,decode")
    parser.add_argument("--settings", default=SETTINGS, type=lambda text: text.split(","))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--msprobe", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve, CLOCKS[options.clock])
        return
    with tempfile.TemporaryDirectory() as scratch:
        other_tree = Path(options.against).resolve()
        if not other_tree.is_dir():
            check_out(options.against, other_tree := scratch)
        heading = f"{'workload':9}{'setting':16}{'plain ms':>9}{'added ms':>9}{'times':>7}"
        print(f"{heading}{'against: ms':>12}{'times':>7}{'share':>7}{'  msprobe' * options.msprobe}", flush=True)
        for workload in options.workloads.split(","):
            compare(other_tree, workload, options)


if __name__ == "__main__":
    main()
