"""Measures `task="tokens"` and the alignment of tokens. docs/reference/measurements.md has the figures.

python -m benchmarks.tokens [--only bytes time scaling sweep]

The exit code is 1 if the sweep refuses a healthy pair or does not place a gross fault.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

import npu_probe
from benchmarks import overhead
from tests.cases import token_layouts, token_sweep

WIDE = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "num_key_value_heads": 8}


def dump_bytes(folder):
    model = token_layouts.language_model(torch.bfloat16, **WIDE, num_hidden_layers=2, vocab_size=32000)
    with npu_probe.capture(model, folder / "wide", task="tokens", level="L0"), torch.no_grad():
        model(torch.randint(1, 32000, (1, 512)), use_cache=False)
    records = list(npu_probe.load(folder / "wide").records())
    values = {v.content for r in records for v in (*r.inputs, *r.outputs) if v.content.rows}
    whole = sum(each.size * getattr(torch, each.line.dtype).itemsize for each in values)
    size = sum(file.stat().st_size for file in (folder / "wide").rglob("*") if file.is_file())
    print(f"The dump takes {size / 1e6:.1f} MB, 1/{whole / size:.0f} of the {whole / 1e6:.0f} MB of its activations.")


def recording_time(folder):
    print("| Work | Level | statistics, s | tokens, s | Ratio |\n|---|---|---|---|---|")
    for name, level in itertools.product(("train", "decode"), ("L0", "mix")):
        model, work = overhead.WORKLOADS[name]()
        times = {"statistics": [], "tokens": []}
        for task in [*times] * 11:
            start = time.perf_counter()
            with npu_probe.capture(model, folder / "timed", level=level, task=task, overwrite=True):
                work()
            times[task].append(time.perf_counter() - start)
        plain, rows = map(statistics.median, times.values())
        print(f"| {name} | `{level}` | {plain:.3f} | {rows:.3f} | {rows / plain:.2f} |")


def scaling(folder):
    """Ten times as many sequences, and then sequences that are ten times as long. All but 10 tokens are decoded."""
    model = token_layouts.language_model(num_hidden_layers=2)
    print("| Sequences | Length | Tokens | compare, s |\n|---|---|---|---|")
    for count, length in ((20, 50), (200, 50), (20, 500)):
        batch = token_layouts.padded(torch.randint(1, 256, (count, length)))
        options = {"task": "tokens", "level": "L0", "overwrite": True}
        with npu_probe.capture(model, folder / "decoded", **options), torch.no_grad():
            token_layouts.in_pieces(model, batch, range(10, length))
        with npu_probe.capture(model, folder / "whole", **options), torch.no_grad():
            model(**batch)
        start = time.process_time()
        result = npu_probe.compare(folder / "decoded", folder / "whole")
        assert result.passed, result
        print(f"| {count} | {length} | {count * length:,} | {time.process_time() - start:.2f} |")


def sweep(folder):
    """Each gross fault at a random site, in bfloat16 against float32, for each layout and task."""
    counts, rng = Counter(), random.Random(0)
    for layout, task in itertools.product(token_layouts.LAYOUTS, ("tokens", "tensor")):
        if layout == (theirs := token_sweep.reference_for(layout)):
            continue
        options = {"task": task, "level": rng.choice(["L0", "mix"])}
        reference = token_sweep.record(folder / "reference", theirs, attention="eager", **options)
        options["in_steps"] = rng.random() < 0.5
        healthy = token_sweep.record(folder / "target", layout, torch.bfloat16, **options)
        counts[("healthy", *sorted(token_sweep.outcomes(healthy, reference)[0]))] += 1
        for fault in token_sweep.faults_for(layout):
            site = rng.choice(token_sweep.SITES)
            if target := token_sweep.record_faulty(folder / "target", layout, fault, site, torch.bfloat16, **options):
                outcomes, result = token_sweep.outcomes(target, reference, fault, site)
                counts[("faulty", *sorted(outcomes))] += 1
                if outcomes != {"found"}:
                    print(layout, options, fault, site, result)
    print(*(f"{', '.join(key)}: {count}" for key, count in counts.items()), sep="\n")
    return bool(counts.keys() - {("healthy", "passed"), ("faulty", "found")})


def main():
    parts = {"bytes": dump_bytes, "time": recording_time, "scaling": scaling, "sweep": sweep}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as scratch:
        has_failed = [parts[name](Path(scratch)) for name in parser.parse_args().only]
    sys.exit(any(has_failed))


if __name__ == "__main__":
    main()
