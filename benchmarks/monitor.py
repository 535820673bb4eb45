"""What the monitor costs beside msprobe's, whether its memory is flat, and how long its report takes.

    python -m benchmarks.monitor [--parts overhead,long] [--steps 10000]

Each tool has a process of its own, with two equal models that train in turns on one intra-op thread: one is
monitored. A monitored step ends with a flush, so the writer's work counts. The figures are medians of wall time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import npu_probe
from benchmarks.overhead import llama, run_child, timed, training

SETTINGS = {
    "default quantities": ("npu_probe", {}),
    "with clipping": ("npu_probe", {}),
    "with update and ratio": ("npu_probe", {"quantities": "grad,param,exp_avg,exp_avg_sq,update,ratio"}),
    "msprobe": ("msprobe", {"wg_distribution": True, "mv_distribution": True, "param_distribution": True}),
}


def trainer(sizes, batch, clip=False):
    torch.manual_seed(0)
    model, backward = training(llama(*sizes), batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return model, optimizer, step


def start_msprobe(model, optimizer, folder, options):
    os.environ["MONITOR_OUTPUT_DIR"] = str(folder / "dump")
    from msprobe.pytorch import TrainerMon

    config = folder / "monitor.json"
    config.write_text(
        json.dumps({"targets": {}, "format": "csv", "ops": ["norm", "min", "max", "mean", "nans"]} | options)
    )
    TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, grad_acc_steps=1, optimizer=optimizer)
    return lambda: None


def overhead(setting, repeats):
    tool, options = SETTINGS[setting]
    (_, _, plain), (model, optimizer, step) = (
        trainer((4096, 256, 688, 4), (4, 128), clip=setting == "with clipping") for _ in range(2)
    )
    with tempfile.TemporaryDirectory() as scratch:
        if tool == "msprobe":
            flush = start_msprobe(model, optimizer, Path(scratch), options)
        else:
            flush = npu_probe.monitor(model, optimizer, Path(scratch) / "dump", **options).flush
        pairs = [(timed(plain), timed(lambda: (step(), flush()))) for _ in range(repeats + 2)][2:]
        size = sum(path.stat().st_size for path in Path(scratch, "dump").rglob("*") if path.is_file())
    assert size, "nothing was recorded"
    return {"plain": statistics.median(a for a, _ in pairs), "ratio": statistics.median(b / a for a, b in pairs)}


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def long_run(steps):
    model, optimizer, step = trainer((32, 16, 16, 4), (1, 4))
    with tempfile.TemporaryDirectory() as scratch:
        dump, page = Path(scratch) / "dump", Path(scratch) / "report.html"
        with npu_probe.monitor(model, optimizer, dump):
            for number in range(1, steps + 1):
                step()
                if number % (steps // 5) == 0:
                    print(f"after {number:6} steps: {resident_megabytes():.1f} MB resident", flush=True)
        size = sum(path.stat().st_size for path in dump.rglob("*") if path.is_file())
        print(f"{len(list(model.parameters()))} parameters, {size / steps / 1e3:.0f} kB a step")
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "npu_probe", "report", dump, "-o", page], check=True)
        print(f"report: {page.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - start:.1f} s")
        print(f"drawn by Chromium in {seconds_to_draw(page):.1f} s")


def seconds_to_draw(page):
    import shutil

    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("canvas")
        tab.screenshot()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", default="overhead,long")
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.child:
        print(json.dumps(overhead(options.child, options.repeats)))
        return
    for setting, (tool, _) in SETTINGS.items() if "overhead" in options.parts else ():
        found = run_child("benchmarks.monitor", tool, "--child", setting, "--repeats", options.repeats)
        print(f"{setting:24}{found['ratio']:6.2f} times the plain step of {found['plain'] * 1e3:.0f} ms", flush=True)
    if "long" in options.parts:
        long_run(options.steps)


if __name__ == "__main__":
    main()
