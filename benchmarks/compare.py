"""Times `compare`: against msprobe's, against another checkout's, and at growing sizes.

    python -m benchmarks.compare [FOLDER] [--only msprobe|steps|experts|checkout ...] [--checkout OTHER]

The tools record the same steps of a tiny Llama, in bf16 and in fp32, as statistics at level mix. The runs are healthy,
so no tool can stop early. `experts` times a mixture of experts with 1,000 and with 10,000 parameters, whose two runs
each leave out another gradient. Dumps in FOLDER are kept, and used again.
"""

import argparse
import functools
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.checkout import run_with
from tests import vendor
from tests.support import ROOT

STEPS = 80  # a little over 100,000 of our records in each dump
SIDES = ("target", "reference")
PARAMETERS = (1_000, 10_000)


def cpu_time(work: Callable[[], object]) -> float:
    """Of this process and its children. Wall time would count whatever else the machine does."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def record_ours(folder: str, side: str, steps: str, passes: str, level: str = "mix") -> None:
    import npu_probe
    from tests.cases.planted import CASES

    model, run = CASES["bf16"].prepare(side)
    with npu_probe.capture(model, Path(folder, side), level=level) as probe:
        for _ in range(int(steps)):
            for _ in range(int(passes)):
                model.zero_grad()
                run()
            probe.step()


def record_experts(folder: str, side: str, parameters: str, level: str, phases: str) -> None:
    """Every expert runs in both runs, and the first or the last has a frozen weight."""
    import torch

    import npu_probe
    from tests.cases.workloads import Fn

    torch.manual_seed(0)
    experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(int(parameters) // 2))
    experts[0 if side == "target" else -1].weight.requires_grad_(False)
    model = Fn(lambda self, x: torch.cat([f(rows) for f, rows in zip(self.experts, x, strict=True)]), experts=experts)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(len(experts), 4, 8)
    with npu_probe.capture(model, Path(folder, side), level=level):
        model(x).square().sum().backward()
        if phases == "update":
            optimizer.step()


def record_theirs(folder: str, side: str) -> None:
    from msprobe.pytorch import PrecisionDebugger

    from tests.cases.planted import CASES

    model, run = CASES["bf16"].prepare(side)
    debugger = PrecisionDebugger(task="statistics", dump_path=str(Path(folder, side)), level="mix")
    for _ in range(STEPS):
        model.zero_grad()
        debugger.start(model)
        run()
        debugger.stop()
        debugger.step()


def time_ours(folder: str) -> dict[str, float | str]:
    from npu_probe import compare, load

    dumps, results = [Path(folder, side) for side in SIDES], []
    seconds = cpu_time(lambda: results.append(compare(*dumps)))
    return {"seconds": seconds, "records": sum(1 for _ in load(dumps[0]).records()), "verdict": results[0].verdict}


def time_theirs(folder: str) -> dict[str, float]:
    """Its command takes one step. All steps run in this process, after a warm-up that pays for the imports."""
    from msprobe.msprobe import main as msprobe

    def compare_step(step: int) -> None:
        target, reference = (str(next(Path(folder, side, f"step{step}").glob("*/dump.json"))) for side in SIDES)
        with tempfile.TemporaryDirectory() as output:
            sys.argv = ["msprobe", "compare", "-tp", target, "-gp", reference, "-o", output]
            msprobe()
            assert list(Path(output).glob("*.csv"))

    compare_step(0)
    seconds = cpu_time(lambda: [compare_step(step) for step in range(STEPS)])
    records = sum(len(json.loads(file.read_text())["data"]) for file in Path(folder, "target").glob("*/*/dump.json"))
    return {"seconds": seconds, "records": records}


JOBS = {job.__name__: job for job in (record_ours, record_experts, record_theirs, time_ours, time_theirs)}


class Timing(NamedTuple):
    seconds: float
    records: int
    verdict: str = ""

    @property
    def per_record(self) -> float:
        return self.seconds / self.records


def in_new_process(job: Callable[..., object], *arguments: object, checkout: Path) -> dict:
    paths = [vendor.msprobe()] if job in (record_theirs, time_theirs) else []
    done = run_with(checkout, "benchmarks.compare", job.__name__, *arguments, paths=paths, capture_output=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def measure(
    label: str, folder: Path, record: Callable, *size: object, expected: str = "", checkout: Path = ROOT
) -> Timing:
    """Records the two runs unless the folder has them, and prints the time that comparing them takes."""
    for side in SIDES:
        if not (folder / side).exists():
            in_new_process(record, folder, side, *size, checkout=checkout)
    timing = Timing(**in_new_process(time_theirs if record is record_theirs else time_ours, folder, checkout=checkout))
    figures = f"{timing.records:>8,} records {timing.seconds:7.2f} s {timing.per_record * 1e6:6.0f} us a record"
    print(f"{label:<44} {figures}  {timing.verdict}", flush=True)
    if expected and timing.verdict != expected:
        sys.exit(f"The verdict should be {expected}.")
    return timing


def measure_steps(folder: Path, steps: int, passes: int) -> Timing:
    label = f"npu_probe, {steps} steps of {passes} passes"
    return measure(label, folder / f"{steps}x{passes}", record_ours, steps, passes, expected="rounding")


def against_msprobe(folder: Path) -> None:
    theirs = measure(f"msprobe, {STEPS} steps", folder / "msprobe", record_theirs)
    print(f"  {measure_steps(folder, STEPS, 1).seconds / theirs.seconds:.1%} of msprobe's time")


def growing_steps(folder: Path) -> None:
    for steps, passes in ((STEPS, 1), (STEPS // 2, 1), (STEPS // 4, 1), (1, STEPS // 4), (1, STEPS)):
        measure_steps(folder, steps, passes)


def growing_experts(folder: Path) -> None:
    for level, phases in itertools.product(("L0", "mix"), ("backward", "update")):
        timings = []
        for count in PARAMETERS:
            label, dumps = f"{count:,} parameters, {level}, up to the {phases}", folder / f"{count}-{level}-{phases}"
            timings.append(measure(label, dumps, record_experts, count, level, phases, expected="diverged"))
        small, large = timings
        time, records = large.seconds / small.seconds, large.records / small.records
        print(f"  {time:.1f} times the time for {records:.1f} times the records")


def against_checkout(folder: Path, other: Path, rounds: int = 2) -> None:
    """Each side judges its own dumps. They take turns, and the best round of each counts."""
    for level in ("L0", "L1", "mix"):
        ours, theirs = [], []
        for _, (name, checkout, times) in itertools.product(
            range(rounds), (("this", ROOT, ours), ("other", other, theirs))
        ):
            dumps, label = folder / f"{name}-{level}", f"{name} checkout, {level}"
            size = STEPS // 4, 1, level
            times.append(measure(label, dumps, record_ours, *size, expected="rounding", checkout=checkout).per_record)
        print(f"  {min(ours) / min(theirs):.2f} times the other checkout's time for each record")


def main() -> None:
    parts = {"msprobe": against_msprobe, "steps": growing_steps, "experts": growing_experts}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=[*parts, "checkout"])
    parser.add_argument("--checkout", type=Path, help="another checkout, with its kernel built")
    options = parser.parse_args()
    if options.checkout:
        parts["checkout"] = functools.partial(against_checkout, other=options.checkout)
    elif "checkout" in (options.only or ()):
        parser.error("--only checkout needs --checkout")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only or parts:
            parts[name]((options.folder or Path(scratch)).absolute())


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in JOBS:
        print(f"\n{json.dumps(JOBS[sys.argv[1]](*sys.argv[2:]))}")
    else:
        main()
