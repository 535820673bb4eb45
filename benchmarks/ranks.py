"""Measures the merging of ranks. docs/reference/measurements.md has the figures.

    python -m benchmarks.ranks scaling [--ranks 8 64]
    python -m benchmarks.ranks sweep [--layouts ddp3 ...] [--dtypes ...] [--tasks ...] [--sites N] [--keep FOLDER]

`scaling` compares a job whose ranks each hold the same amount with one process. Its ranks are recorded one after the
other. `sweep` plants the mutation sweep's gross faults on one rank of each layout, and compares in both orders. Its
exit code is 1 if a fault passed or a healthy job was blamed.
"""

import argparse
import os
import random
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import npu_probe
from tests.cases import mutants, parallel
from tests.cases.parallel import LAYOUTS, Job

LAYERS, WIDTH, ROWS = 24, 256, 64  # rows for each rank
OUTCOMES = ("found", "misplaced", "inconclusive", "passed", "blamed")


def record_data_parallel(folder, count):
    """Each rank's forward and backward pass, and those of one process on the whole batch."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(LAYERS)))
    model.requires_grad_(False)  # so that no gradient waits for a reduction
    batch = torch.randn(count * ROWS, WIDTH)

    def record(name, rows):
        with npu_probe.capture(model, folder / name, task="tensor", level="L0"):
            model(rows.clone().requires_grad_()).sin().mean().backward()

    record("single", batch)
    for rank, rows in enumerate(batch.chunk(count)):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(count)):
            record("job", rows)
    return folder / "job", folder / "single"


def scaling(options):
    print("ranks  MiB of tensors  one value, MiB  CPU seconds  for each rank  peak MiB  verdict")
    for count in options.ranks:
        with tempfile.TemporaryDirectory() as scratch:
            dumps = record_data_parallel(Path(scratch), count)
            size = sum(file.stat().st_size for file in dumps[0].rglob("*.safetensors")) / 2**20
            seconds = []
            for _ in range(3):
                start = time.process_time()
                result = npu_probe.compare(*dumps)
                seconds.append(time.process_time() - start)
            tracemalloc.start()
            npu_probe.compare(*dumps)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
        value, least = count * ROWS * WIDTH * 4 / 2**20, min(seconds)
        print(
            f"{count:5}  {size:14.0f}  {value:14.1f}  {least:11.2f}  {least / count:13.3f}  {peak:8.0f} ",
            result.verdict,
        )


def faulty_jobs(healthy, sites):
    """Each fault is on one rank of the stage that holds its site, except that a lost gradient would hang the others."""
    layout = LAYOUTS[healthy.layout]
    for fault in mutants.GROSS:
        draw = random.Random(f"{healthy.layout} {healthy.dtype} {fault}")
        places = parallel.UPDATED if fault.startswith("update") else parallel.SITES
        if fault == "missing_gradient" and "dtensor" in layout.style:  # DTensor's own backward needs one
            places = [site for site in places if not site.endswith(("up", "down"))]
        for site in draw.sample(places, min(sites, len(places))):
            ranks = layout.data * layout.tensor
            rank = parallel.stage_of(site, layout) * ranks + draw.randrange(ranks)
            yield healthy._replace(bug=fault, site=site, rank=None if fault == "missing_gradient" else rank)


def sweep(options):
    healthy = [
        Job(layout, task=task, dtype=dtype, steps=1)
        for task in options.tasks
        for layout in options.layouts
        for dtype in options.dtypes
    ]
    jobs = [job for each in healthy for job in (each, *faulty_jobs(each, options.sites))]
    counts = {(task, is_faulty): Counter() for task in options.tasks for is_faulty in (True, False)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = parallel.record_apart(jobs, Path(options.keep or scratch))
        for job in jobs:
            dumps = folder / job.name, folder / job.reference.name
            results = npu_probe.compare(*dumps), npu_probe.compare(*dumps[::-1])
            mutant = mutants.Mutant(None, job.bug or "healthy", job.site)
            outcomes = [mutants.outcome(mutant, result) for result in results]
            worse = max(outcomes, key=OUTCOMES.index if job.bug else ("passed", "inconclusive", "blamed").index)
            count = counts[job.task, bool(job.bug)]
            count[worse] += 1
            if job.rank:  # rank 0 is also named where none stands out
                count["on a rank other than 0"] += 1
                count["with that rank"] += worse == "found" and results[0].culprits[0].rank == job.rank
            if worse != ("found" if job.bug else "passed") and (worse != "inconclusive" or job.task == "tensor"):
                answers = [f"{c.module} ({c.phase}): {c.detail}" for result in results for c in result.culprits[:1]]
                print(job.name, *outcomes, *dict.fromkeys(answers), *results[0].gaps[:1], sep="\n    ")
    for (task, is_faulty), count in counts.items():
        print(f"{task}, {'faults' if is_faulty else 'healthy'}:", dict(+count))
    return any(count["passed" if is_faulty else "blamed"] for (_, is_faulty), count in counts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("scaling", "sweep"))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=[name for name in LAYOUTS if name != "single"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--tasks", nargs="+", default=["tensor", "statistics"])
    parser.add_argument("--sites", type=int, default=1)
    parser.add_argument("--keep", metavar="FOLDER")
    options = parser.parse_args()
    return (scaling if options.what == "scaling" else sweep)(options)


if __name__ == "__main__":
    sys.exit(main())
