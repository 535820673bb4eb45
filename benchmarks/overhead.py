"""What recording costs, as a multiple of the plain run, beside msprobe and PyTorch's DebugMode.

    python -m benchmarks.overhead [--tools npu_probe,msprobe,DebugMode] [--workloads train,decode,smollm2]

Each tool and setting has a process of its own, which alternates plain and recorded runs on one intra-op thread.
A recorded run includes setting the tool up and its final flush. The figures are medians of wall time.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import vendor

SETTINGS = {
    "L0 statistics": {"level": "L0", "task": "statistics"},
    "mix statistics": {"level": "mix", "task": "statistics"},
    "mix tensor": {"level": "mix", "task": "tensor"},
    "step not selected": {"level": "mix", "task": "statistics", "steps": [10**6]},
}


def llama(vocabulary, hidden, mlp, layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4))


def training(model, batch=(4, 128)):
    import torch

    ids = torch.randint(model.config.vocab_size, batch)

    def run():
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()

    return model, run


def decoding(model):
    import torch

    ids = torch.randint(3, model.config.vocab_size, (1, 16))
    return model.eval(), lambda: model.generate(
        ids, min_new_tokens=8, max_new_tokens=8, do_sample=False, pad_token_id=0
    )


def smollm2():
    import torch
    from transformers import AutoModelForCausalLM

    return decoding(AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16))


WORKLOADS = {
    "train": lambda: training(llama(4096, 256, 688, 4)),
    "decode": lambda: decoding(llama(8192, 512, 1376, 8)),
    "smollm2": smollm2,
}


def npu_probe_tool(model, folder, options):
    import npu_probe

    if "steps" not in options:
        return lambda: npu_probe.capture(model, folder, **options)

    def between_selected_steps():
        """A long run pays for setting up only once, so that is done before the clock starts."""
        probe = npu_probe.capture(model, folder, **options)
        probe.step()
        return Untimed(probe)

    return between_selected_steps


class Untimed(contextlib.AbstractContextManager):
    def __init__(self, probe):
        self.close = probe.close

    def __exit__(self, *_):
        return None


def msprobe_tool(model, folder, options):
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(
        dump_path=str(folder), level=options["level"], task=options["task"], step=options.get("steps")
    )

    @contextlib.contextmanager
    def one_step():
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    return one_step


def debug_mode_tool(model, folder, options):
    from torch.utils._debug_mode import DebugMode

    @contextlib.contextmanager
    def hashing():
        with DebugMode(record_nn_module=True), DebugMode.log_tensor_hashes(hash_inputs=True):
            yield

    return hashing


TOOLS = {"npu_probe": npu_probe_tool, "msprobe": msprobe_tool, "DebugMode": debug_mode_tool}


def timed(run, context=contextlib.nullcontext, set_up_first=False):
    entered = context() if set_up_first else None
    start = time.perf_counter()
    with entered or context():
        run()
    seconds = time.perf_counter() - start
    if isinstance(entered, Untimed):
        entered.close()
    return seconds


def measure(tool, workload, setting, repeats):
    """Runs in the child process."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, run = WORKLOADS[workload]()
    run()
    # msprobe leaves its patches in place, so its plain runs have to come first.
    plain = [timed(run) for _ in range(max(repeats, 5))] if tool == "msprobe" else []
    recorded = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "dump"
        context = TOOLS[tool](model, folder, SETTINGS[setting])
        for _ in range(repeats + 1):
            if tool != "msprobe":
                plain.append(timed(run))
            recorded.append(timed(run, context, set_up_first=tool == "npu_probe" and "steps" in SETTINGS[setting]))
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            for written in folder.glob("*"):
                shutil.rmtree(written)
    base = statistics.median(plain)
    return {"plain": base, "ratio": statistics.median(recorded[1:]) / base, "megabytes": size / 1e6}


def run_child(module, tool, *arguments):
    """The last line of JSON that the module prints."""
    paths = [str(Path(__file__).parent.parent), *([str(vendor.msprobe())] if tool == "msprobe" else [])]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--workloads", default="train,decode")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--peer-repeats", type=int, default=2, help="msprobe takes many seconds a run")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*options.child[:3], int(options.child[3]))))
        return
    print(f"{'workload':9}{'setting':19}{'tool':11}{'plain ms':>9}{'times':>8}{'MB':>9}")
    for workload in options.workloads.split(","):
        for setting in SETTINGS:
            for tool in options.tools.split(","):
                if tool == "DebugMode" and setting != "mix statistics":
                    continue  # it has one level, and writes nothing
                repeats = options.peer_repeats if tool == "msprobe" else options.repeats
                found = run_child("benchmarks.overhead", tool, "--child", tool, workload, setting, repeats)
                figures = f"{found['plain'] * 1e3:9.0f}{found['ratio']:8.2f}{found['megabytes']:9.1f}"
                print(f"{workload:9}{setting:19}{tool:11}{figures}", flush=True)


if __name__ == "__main__":
    main()
