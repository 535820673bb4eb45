"""Runs real msprobe on pairs. Started by accuracy.py, with msprobe on its path: `msprobe_answers.py FOLDER NAME...`.

Writes FOLDER/NAME.json: the rows that `msprobe compare` flags, in its order, from statistics dumps at mix.
"""

import csv
import json
import multiprocessing
import shutil
import sys
from pathlib import Path

import torch
import transformers
from msprobe.msprobe import main as msprobe_command
from msprobe.pytorch import PrecisionDebugger

from benchmarks.accuracy import PAIRS
from tests.cases import jobs


def forked(function, *arguments):
    """msprobe allows one debugger for each process."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


def record(pair, folder):
    model = pair.build()
    debugger = PrecisionDebugger(task="statistics", dump_path=str(folder), level="mix", step=[0])

    def end_step():
        debugger.stop()
        debugger.step()

    debugger.start(model)
    jobs.run(model, end_step)
    debugger.stop()


def compare(target, reference, output):
    sys.argv = ["msprobe", "compare", "-tp", str(target), "-gp", str(reference), "-o", str(output)]
    msprobe_command()


def place(row, parents):
    """The module and phase of a row such as `Tensor.__mul__.3.forward.output.0`."""
    parts = row.split(".")
    name = next((name for n in range(len(parts), 0, -1) if (name := ".".join(parts[:n])) in parents), row)
    phase = "backward" if {"backward", "parameters_grad"} & set(parts) else "forward"
    module = (name if name.startswith("Module.") else parents.get(name) or "").split(".")
    end = next((n for n, part in enumerate(module) if part in ("forward", "backward", "parameters_grad")), 1)
    return ".".join(module[1 : end - 1]), phase


def flagged_rows(pair, folder):
    reference, target = folder / f"reference-{pair.job}", folder / "target"
    shutil.rmtree(target, ignore_errors=True)
    if not (reference.exists() or forked(record, pair.reference, reference)) or not forked(record, pair, target):
        return None
    mine, theirs = (next(side.glob("step0/*/dump.json")) for side in (target, reference))
    if not forked(compare, mine, theirs, target / "compared"):
        return None
    parents = json.loads(mine.with_name("construct.json").read_text())
    with next(target.glob("compared/*.csv")).open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["Result"] in ("error", "warning")]
    return [(*place(row["NPU Name"], parents), row["Result"], row["Err_message"]) for row in rows]


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.LlamaForCausalLM  # noqa: B018  # imported once, not in each fork
    folder = Path(sys.argv[1])
    for name in sys.argv[2:]:
        (folder / f"{name}.json").write_text(json.dumps(flagged_rows(PAIRS[name], folder)))
