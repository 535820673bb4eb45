"""Times trace alignment against torch_npu's, and at growing sizes. Run: python -m benchmarks.align_trace"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from npu_probe import align_trace
from tests.trace.traces import fork_and_join, vendor_aligner

COMPARED = 40_000
SIZES = (40_000, 250_000, 1_000_000)
# The vendor's time grows with the number of waits and the length of their streams, so the shape matters.
SHAPES = {"4 streams": {"branches": 3, "kernels": 6}, "2 streams": {"branches": 1, "kernels": 1}}
ALIGNERS = {"npu_probe": lambda: align_trace, "torch_npu": vendor_aligner}


def measure(aligner: str, raw: str, repeats: int) -> float:
    """The least CPU time from file to file. Imports are left out."""
    align, times = ALIGNERS[aligner](), []
    for _ in range(repeats):
        start = time.process_time()
        align(raw, f"{raw}.out")
        times.append(time.process_time() - start)
    return min(times)


def in_new_process(aligner: str, raw: Path, repeats: int) -> float:
    command = [sys.executable, "-m", "benchmarks.align_trace", aligner, str(raw), str(repeats)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "graph.json")
        for size, (label, shape) in itertools.product(SIZES, SHAPES.items()):
            per_round = len(fork_and_join(1, **shape))
            rounds = -(-size // per_round)
            events = rounds * per_round
            raw.write_text(json.dumps(fork_and_join(rounds, **shape)))
            ours = in_new_process("npu_probe", raw, 3 if size == COMPARED else 1)
            line = f"{label}, {events:>9,} events: {ours:6.3f} s, {ours / events * 1e6:4.1f} us an event"
            if size == COMPARED:
                theirs = in_new_process("torch_npu", raw, 1)
                line += f"; torch_npu {theirs:.2f} s, {theirs / ours:.0f} times as long"
            print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(sys.argv[1], sys.argv[2], int(sys.argv[3])))
    else:
        main()
