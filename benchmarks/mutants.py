"""Scores `compare` on faulty kernels planted in bulk, and on healthy pairs. See docs/reference/measurements.md.

    python -m benchmarks.mutants [--subjects llama zoo_t5 ...] [--precisions ...] [--levels ...] [--tasks ...]
                                 [--faults ...] [--only faults|healthy] [--pretrained] [--keep FOLDER]

Each pair is compared in both orders, and counts as its worse outcome. A fault that changed nothing is not counted.
The exit code is 1 if a gross fault passed, a healthy pair was refused, or one of the rules A, B and H was broken.
"""

import argparse
import itertools
import math
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

import npu_probe
from benchmarks.checkout import run_with
from tests.cases import mutants, zoo
from tests.cases.mutants import FAULTS, GROSS, LEVELS, PRECISIONS, SUBJECTS, SUBTLE, TASKS, VIOLATIONS

FAULTY = ("found", "misplaced", "inconclusive", "passed")  # from best to worst
HEALTHY = ("passed", "inconclusive", "blamed")


def compare_without_resolution(target, reference):
    """For versions whose results state no resolution, and so promise nothing under rule H."""
    result = npu_probe.compare(target, reference)
    resolution = getattr(result, "resolution", SimpleNamespace(typical=math.inf, worst=math.inf))
    return SimpleNamespace(verdict=result.verdict, culprits=result.culprits, gaps=result.gaps, resolution=resolution)


def worse_outcome(score):
    return max(score.outcomes, key=(HEALTHY if score.mutant.fault == "healthy" else FAULTY).index)


def counts(scores, outcomes):
    counted = Counter(map(worse_outcome, scores))
    return [counted[outcome] for outcome in outcomes]


def grouped(scores, *fields):
    """The scores by these fields of their setups."""
    groups = {}
    for score in scores:
        groups.setdefault(tuple(getattr(score.mutant.setup, field) for field in fields), []).append(score)
    return dict(sorted(groups.items()))


def table(title, header, rows):
    if rows:
        print(f"\n### {title}\n")
        for row in (header, ["---"] * len(header), *rows):
            print("|", " | ".join(map(str, row)), "|")


def gross_table(scores):
    groups = grouped(scores, "level", "task", "precision")
    groups |= {(*level, "all", "all"): group for level, group in grouped(scores, "level").items()}
    rows = [
        [*key, len(group), *counts(group, FAULTY), f"{counts(group, FAULTY)[0] / len(group):.1%}"]
        for key, group in groups.items()
    ]
    header = ["Level", "Task", "Precision", "Faults", "Placed first", "Misplaced", "Inconclusive", "Passed", "First"]
    table("Gross faults", header, rows)


def subtle_table(scores):
    precisions = [precision for (precision,) in grouped(scores, "precision")]
    rows = []
    for fault in SUBTLE:
        for key, group in grouped([each for each in scores if each.mutant.fault == fault], "level", "task").items():
            columns = grouped(group, "precision")
            cells = [" / ".join(map(str, counts(columns.get((each,), []), FAULTY))) for each in precisions]
            rows.append([fault, *key, *cells])
    header = ["Fault", "Level", "Task", *precisions]
    table("Subtle faults: placed first / misplaced / inconclusive / passed", header, rows)


def resolutions(scores):
    """Over the pairs that passed: the median of the typical resolution, and the median and largest of the worst."""
    passed = [score for score in scores if worse_outcome(score) == "passed"]
    if not passed:
        return ["", "", ""]
    typical, worst = [score.typical_resolution for score in passed], [max(score.resolutions) for score in passed]
    return [f"{value:.2g}" for value in (statistics.median(typical), statistics.median(worst), max(worst))]


def healthy_table(scores):
    groups = grouped(scores, "level", "task", "precision")
    rows = [[*key, *counts(group, HEALTHY), *resolutions(group)] for key, group in groups.items()]
    header = ["Level", "Task", "Precision", "Passed", "Inconclusive", "Blamed"]
    table("Healthy pairs", [*header, "Typical resolution, median", "Worst, median", "Worst, largest"], rows)


def listing(title, scores):
    if scores:
        print(f"\n### {title}: {len(scores)}\n")
        print("\n".join(f"- {score}" for score in scores))


def report(scores, list_misplaced):
    """Prints the tables and the violations, and returns how many of those there are."""
    gross = [score for score in scores if score.mutant.fault in GROSS]
    gross_table(gross)
    subtle_table([score for score in scores if score.mutant.fault in SUBTLE])
    healthy_table([score for score in scores if score.mutant.fault == "healthy"])
    if list_misplaced:
        followed = [each for each in scores if each.mutant.setup.task == "follow" and each.mutant.fault in SUBTLE]
        listing("Subtle faults not placed first by following", [e for e in followed if worse_outcome(e) != "found"])
        listing("Gross faults not placed first", [each for each in gross if worse_outcome(each) in FAULTY[1:3]])
    violations = {title: find(scores) for title, find in VIOLATIONS.items()}
    for title, found in violations.items():
        listing(title, found)
    return sum(map(len, violations.values()))


def subjects(options):
    if options.subjects:
        return options.subjects
    faulty = SUBJECTS if options.pretrained else mutants.SMALL
    healthy = [name for name in zoo.ZOO if options.pretrained or name.removeprefix("zoo_") in zoo.SMALL]
    return [*faulty] if options.only == "faults" else [*faulty, *healthy]


def run(options, folder):
    faults = () if options.only == "healthy" else options.faults
    compare = compare_without_resolution if options.in_checkout else npu_probe.compare
    scores = []
    for fields in itertools.product(subjects(options), options.precisions, options.levels, options.tasks):
        setup = mutants.Setup(*fields)
        if (setup.level, setup.task) == ("L1", "follow"):  # which has no edges to follow at
            continue
        new = list(mutants.sweep(setup, folder, options.seed, options.sites, faults, bool(options.keep), compare))
        print(*setup, f"healthy: {worse_outcome(new[0])}", dict(Counter(map(worse_outcome, new[1:]))), file=sys.stderr)
        scores += new
    return scores


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, choices in {"precisions": PRECISIONS, "levels": LEVELS, "tasks": TASKS}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    for name, choices, default in (("subjects", [*SUBJECTS, *zoo.ZOO], None), ("faults", FAULTS, FAULTS)):
        names = ", ".join(choices).replace("%", "%%")
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=default, metavar="NAME", help=names)
    parser.add_argument("--only", choices=["faults", "healthy"], help="leave out the zoo, or the faults")
    parser.add_argument("--pretrained", action="store_true", help="add the pretrained models")
    parser.add_argument("--seed", type=int, default=0, help="draws the sites")
    parser.add_argument("--sites", type=int, default=1, help="for each fault, subject and precision")
    parser.add_argument("--misplaced", action="store_true", help="also list the gross faults not placed first")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the dumps here, and use them again")
    parser.add_argument("--checkout", type=Path, help="record and judge with its npu_probe; give it its own --keep")
    parser.add_argument("--in-checkout", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    options = parse()
    if options.checkout and not options.in_checkout:
        return run_with(options.checkout, "benchmarks.mutants", *sys.argv[1:], "--in-checkout").returncode
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as scratch:
        scores = run(options, options.keep or Path(scratch))
    violations = report(scores, options.misplaced)
    print(f"\n{len(scores)} pairs, {violations} violations.")
    if violations and not options.keep:
        print("The dumps are deleted. To look at them, run those setups again with --keep.")
    return int(violations > 0)


if __name__ == "__main__":
    sys.exit(main())
