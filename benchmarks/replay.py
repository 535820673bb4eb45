"""Counts the planted faults that `replay` passes, and its false alarms. docs/reference/measurements.md has the figures.

python -m benchmarks.replay [--size 64] [--seeds 1] [--only faults|models]
"""

import argparse
import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path

import torch
from click.testing import CliRunner

from npu_probe.cli import main as command
from tests.checking import sweep


def faults(size, seeds):
    states, operators = Counter(), set()
    for seed, program, dtype in itertools.product(range(seeds), sweep.PROGRAMS, sweep.DTYPES):
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as folder:
            for op, fault, path, outcome in sweep.sweep(program, dtype, size, Path(folder)):
                operators.add(op)
                states["faulty" if fault else "healthy", outcome.state] += 1
                if outcome.state != ("failed" if fault else "passed"):
                    print(f"{outcome.state}: {fault or 'healthy'}, {op} {path}, {program}, {dtype}. {outcome.detail}")
    print(f"{len(operators)} operators:", {" ".join(key): count for key, count in sorted(states.items())})


def models(seeds):
    totals = Counter()
    for seed, name, dtype in itertools.product(range(seeds), sweep.MODELS, sweep.DTYPES):
        torch.manual_seed(seed)
        for task in ("tensor", "check"):
            with tempfile.TemporaryDirectory() as folder:
                sweep.record_training(name, dtype, Path(folder), task, layers=2, steps=2)
                result = json.loads(CliRunner().invoke(command, ["replay", folder, "--json"]).stdout)
            totals.update(result["coverage"] | {f"{task} {result['verdict']}": 1})
            print(name, dtype, task, result["verdict"], result["coverage"], flush=True)
            for line in [f"{each['name']}: {each['detail']}" for each in result["culprits"]] + result["gaps"]:
                print(f"    {line}")
    print(dict(totals))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="the side of the operators' input, a multiple of 32")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", choices=["faults", "models"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only != "models":
        faults(options.size, options.seeds)
    if options.only != "faults":
        models(options.seeds)


if __name__ == "__main__":
    main()
