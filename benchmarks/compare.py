"""Times `compare` against msprobe's, and at growing sizes. Run: python -m benchmarks.compare [FOLDER]

Both tools record the same steps of a tiny Llama, in bf16 and in fp32, as statistics at level mix. The runs are
healthy, so neither tool can stop early. Dumps in FOLDER are kept, and used again.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests import vendor
from tests.support import environment

STEPS = 80  # a little over 100,000 of our records in each dump
SIDES = ("target", "reference")


def cpu_time(work: Callable[[], object]) -> float:
    """Of this process and its children. Wall time would count whatever else the machine does."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def record_ours(folder: str, side: str, steps: str, passes: str) -> None:
    import npu_probe
    from tests.cases.planted import CASES

    model, run = CASES["bf16"].prepare(side)
    with npu_probe.capture(model, Path(folder, side)) as probe:
        for _ in range(int(steps)):
            for _ in range(int(passes)):
                model.zero_grad()
                run()
            probe.step()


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


def time_ours(folder: str) -> dict[str, float]:
    from npu_probe import compare

    results = []
    seconds = cpu_time(lambda: results.append(compare(*(Path(folder, side) for side in SIDES))))
    assert results[0].verdict == "rounding", results[0]
    return {"seconds": seconds, "records": results[0].coverage.total // 2}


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


JOBS = {job.__name__: job for job in (record_ours, record_theirs, time_ours, time_theirs)}


def in_new_process(job: Callable[..., object], *arguments: object) -> dict[str, float]:
    variables = environment()
    if job in (record_theirs, time_theirs):
        variables["PYTHONPATH"] += os.pathsep + str(vendor.msprobe())
    command = [sys.executable, "-m", "benchmarks.compare", job.__name__, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def measure(label: str, folder: Path, record: Callable[..., None], time: Callable[..., object], *size: int) -> float:
    for side in SIDES:
        if not (folder / side).exists():
            in_new_process(record, folder, side, *size)
    seconds, records = in_new_process(time, folder).values()
    print(f"{label:<32} {records:>8,} records {seconds:7.2f} s {seconds / records * 1e6:6.0f} us a record", flush=True)
    return seconds


def main(folder: Path) -> None:
    theirs = measure(f"msprobe, {STEPS} steps", folder / "msprobe", record_theirs, time_theirs)
    for steps, passes in ((STEPS, 1), (STEPS // 2, 1), (STEPS // 4, 1), (1, STEPS // 4), (1, STEPS)):
        label = f"npu_probe, {steps} steps of {passes} passes"
        ours = measure(label, folder / f"{steps}x{passes}", record_ours, time_ours, steps, passes)
        if steps == STEPS:
            print(f"  {ours / theirs:.1%} of msprobe's time")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in JOBS:
        print(f"\n{json.dumps(JOBS[sys.argv[1]](*sys.argv[2:]))}")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())
