"""Scores npu_probe and msprobe on the pairs of runs in tests/cases. docs/reference/measurements.md has the method.

    python -m benchmarks.accuracy FOLDER [--setups mix-statistics ...] [--no-msprobe]

FOLDER keeps the dumps and msprobe's answers, so a second run only compares. With tensors it takes about 15 GB.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

import npu_probe
from tests import vendor
from tests.cases.field import FIELD
from tests.cases.held_out import HELD_OUT
from tests.cases.pairs import TUNING
from tests.support import ROOT, environment

SETS = {"tuning": TUNING, "field": FIELD, "held out": HELD_OUT}
PAIRS = {name: pair for pairs in SETS.values() for name, pair in pairs.items()}
SETUPS = ["mix-statistics", "mix-tensor", "L0-statistics", "L1-statistics"]


def dump(pair, folder, setup):
    if not folder.exists():
        level, task = setup.split("-")
        pair.record(folder.with_suffix(".part"), level=level, task=task, overwrite=True).rename(folder)
    return folder


def our_outcome(name, folder, setup):
    pair = PAIRS[name]
    reference = dump(pair.reference, folder / setup / f"reference-{pair.job}", setup)
    result = npu_probe.compare(dump(pair, folder / setup / name, setup), reference)
    if pair.is_answered(result):
        return "right"
    return "inconclusive" if result.verdict == "inconclusive" else "wrong"


def msprobe_rows(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in PAIRS if not (folder / f"{name}.json").exists()]:
        command = [sys.executable, ROOT / "benchmarks" / "msprobe_answers.py", folder, *missing]
        with (folder / "log.txt").open("a") as log:
            variables = environment(PYTHONPATH=f"{ROOT}:{vendor.msprobe()}")
            subprocess.run(command, env=variables, stdout=log, stderr=log, check=True)
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in PAIRS}


def msprobe_outcome(pair, rows, counts):
    """Its answer is the first row that it flags, among those that count."""
    if rows is None:
        return "inconclusive"
    places = [(module, phase) for module, phase, _, message in rows if any(map(counts, json.loads(message)))]
    right = bool(places) and pair.is_first(*places[0]) if pair.culprits else not places
    return "right" if right else "wrong"


def report(tool, outcomes):
    for title, pairs in SETS.items():
        healthy = [outcomes[name] for name, pair in pairs.items() if not pair.culprits]
        bugs = [outcomes[name] for name, pair in pairs.items() if pair.culprits]
        print(
            f"{tool:34}{title:10}false alarms {healthy.count('wrong')}/{len(healthy)}, "
            f"healthy but inconclusive {healthy.count('inconclusive')}, bugs first {bugs.count('right')}/{len(bugs)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=SETUPS)
    parser.add_argument("--no-msprobe", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for setup in options.setups:
        outcomes = {name: our_outcome(name, options.folder, setup) for name in PAIRS}
        report(f"npu_probe {setup}", outcomes)
        print("    not right:", {name: outcome for name, outcome in outcomes.items() if outcome != "right"}, flush=True)
    if not options.no_msprobe:
        rows = msprobe_rows(options.folder.resolve() / "msprobe")
        readings = {
            "every flag": lambda message: True,
            "dtype flags ignored": lambda message: "dtype" not in message,
            "flags on values only": lambda message: not any(word in message for word in ("dtype", "shape", "_Grad")),
        }
        for title, counts in readings.items():
            report(f"msprobe, {title}", {name: msprobe_outcome(PAIRS[name], rows[name], counts) for name in PAIRS})


if __name__ == "__main__":
    main()
