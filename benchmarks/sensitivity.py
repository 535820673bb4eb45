"""Plots the share of small faults that are placed first against their size, for free runs and for following.

    python -m benchmarks.sensitivity docs/images/sensitivity.svg [--sites N] [--keep FOLDER]

The faults are noise in one module's result or gradient, in the sweep's four small models at L0, in bfloat16 against
float32. It needs matplotlib.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch
from matplotlib import pyplot

from tests.cases import mutants

SIZES = (0.003, 0.005, 0.007, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.4)
CURVES = {"statistics": ("two free runs", "#c0562b"), "follow": ("following", "#1f6fb2")}


def share_found(task, phase, size, sites, folder):
    name = f"{phase}_noise_of_{size}"
    mutants.FAULTS[name] = mutants.Fault(mutants.noise(size), phase)
    setups = [mutants.Setup(subject, "bfloat16", "L0", task) for subject in mutants.SMALL]
    faulty = (mutant for setup in setups for mutant in mutants.mutants(setup, 0, sites, [name]) if mutant.site)
    found = [mutants.score(mutant, folder).outcomes == ("found", "found") for mutant in faulty]
    return 100 * sum(found) / len(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--sites", type=int, default=4, help="for each model and size")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the dumps here, and use them again")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        for (task, (label, colour)), phase in itertools.product(CURVES.items(), ("forward", "backward")):
            shares = [share_found(task, phase, size, options.sites, options.keep or Path(scratch)) for size in SIZES]
            print(label, phase, dict(zip(SIZES, shares, strict=True)), flush=True)
            axes.plot(
                SIZES, shares, "o-" if phase == "forward" else "s--", color=colour, ms=4, label=f"{label}, {phase}"
            )
    axes.set(xscale="log", xlabel="Error that the fault adds", ylabel="Placed first, %")
    axes.set_xticks(SIZES, [f"{100 * size:g}%" for size in SIZES])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
