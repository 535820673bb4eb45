"""Plants the sweep's faults in ports. `--scaling` times the matching, and `--vllm` tries vLLM's Llama."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import npu_probe
from npu_probe.analysis.align.ported.matching import match_port
from npu_probe.analysis.align.view import view_of
from npu_probe.collector import collector_paused
from tests import vendor
from tests.cases import mutants, port_mutants, ports
from tests.support import ROOT, environment

OUTCOMES = ("found", "around", "misplaced", "inconclusive", "passed")


def sweep(options, folder):
    faults = options.faults or mutants.GROSS
    print(f"| Level | Task | Faults | {' | '.join(OUTCOMES)} | Healthy pairs that pass |")
    for level, task in (each.split(":") for each in options.evidence):
        counts, healthy = Counter(), []
        for subject, precision in itertools.product(options.subjects, options.precisions):
            setup = mutants.Setup(subject, precision, level, task)
            for score in port_mutants.sweep(setup, folder, options.seed, options.sites, faults):
                worse = max(score.outcomes, key=OUTCOMES.index)
                if score.fault == "healthy":
                    healthy.append(set(score.outcomes) == {"passed"})
                else:
                    counts[worse] += 1
                if worse not in (("passed",) if score.fault == "healthy" else ("found", "around")):
                    print(" ", *setup, score.fault, score.site, *score.outcomes, score.answer[:300], flush=True)
        cells = level, task, counts.total(), *(counts[each] for each in OUTCOMES), f"{sum(healthy)} of {len(healthy)}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def scaling(folder):
    for layers in (20, 80, 320):
        original = ports.varied(ports.llama(num_hidden_layers=layers))
        for name, model in (("port", ports.Serving(original).bfloat16()), ("original", original)):
            with npu_probe.capture(model, folder / name, task="tensor", level="L0", overwrite=True):
                ports.forward(model)
        views = [view_of(npu_probe.load(folder / name), 0, 0) for name in ("port", "original")]
        seconds = []
        for pair in (views, views[1:] * 2):
            start = time.process_time()
            with collector_paused():
                match_port(*pair)
            seconds.append(time.process_time() - start)
        print(f"{layers} layers: {seconds[0]:.2f} s for a port, {1000 * seconds[1]:.1f} ms for twins")


def vllm(folder):
    """It downloads 300 MB once, and installs nothing."""
    wheels = vendor.unpacked(*Path(__file__).with_name("vllm_requirements.txt").read_text().split())
    variables = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": 1, "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"VLLM_CACHE_ROOT": folder, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{ROOT}{os.pathsep}{wheels}"}
    subprocess.run([sys.executable, "-m", "benchmarks.vllm_job", folder], env=environment(**variables), check=True)
    for name in ("healthy", "kv_order", "eps"):
        for dumps in itertools.permutations((folder / name, folder / "original")):
            print(name, str(npu_probe.compare(*dumps)).partition("\n")[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--vllm", action="store_true")
    parser.add_argument("--subjects", nargs="+", default=list(port_mutants.SITES))
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--evidence", nargs="+", default=["L0:tensor", "mix:tensor", "L0:follow", "L0:statistics"])
    parser.add_argument("--faults", nargs="+", choices=mutants.FAULTS)
    parser.add_argument("--sites", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        run = scaling if options.scaling else vllm if options.vllm else functools.partial(sweep, options)
        run(Path(folder))


if __name__ == "__main__":
    main()
