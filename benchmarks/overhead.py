"""What recording costs, as a multiple of the plain run, beside msprobe and PyTorch's DebugMode.

    python -m benchmarks.overhead [--tools npu_probe,msprobe,DebugMode] [--workloads train,decode,smollm2]
    python -m benchmarks.overhead --device [npu:3]

Each tool and setting has a process of its own, which alternates plain and recorded runs on one intra-op thread.
A recorded run includes setting the tool up and its final flush. The figures are medians of wall time.

With --device, the workload is a Llama of 1.2B parameters in bf16, the settings are those that save no tensors, and the
peers are those that are installed. Every run ends by waiting for the device, and npu_probe is set up beforehand.
"""

import argparse
import contextlib
import importlib.util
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


def llama(vocabulary, hidden, mlp, layers, heads=(8, 4), **more):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=heads[0], num_key_value_heads=heads[1], **more))


def training(model, batch=(4, 128)):
    import torch

    ids = torch.randint(model.config.vocab_size, batch).to(model.device)

    def run():
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()

    return model, run


def decoding(model):
    import torch

    ids = torch.randint(3, model.config.vocab_size, (1, 16)).to(model.device)
    return model.eval(), lambda: model.generate(
        ids, min_new_tokens=8, max_new_tokens=8, do_sample=False, pad_token_id=0
    )


def smollm2(device="cpu"):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    return decoding(model.to(device))


def llama_1b(device="cpu"):
    import torch

    with torch.device(device):
        model = llama(128256, 2048, 8192, 16, heads=(32, 8), tie_word_embeddings=True)
    return training(model.bfloat16(), batch=(2, 2048))


WORKLOADS = {
    "train": lambda device="cpu": training(llama(4096, 256, 688, 4).to(device)),
    "decode": lambda device="cpu": decoding(llama(8192, 512, 1376, 8).to(device)),
    "llama1b": llama_1b,
    "smollm2": smollm2,
}


def npu_probe_tool(model, folder, options):
    import npu_probe

    def set_up():
        """A long run pays for setting up only once, so that is done before the clock starts."""
        probe = npu_probe.capture(model, folder, **options)
        probe.step()
        return Untimed(probe)

    return set_up if is_set_up_first(model, options) else lambda: npu_probe.capture(model, folder, **options)


def is_set_up_first(model, options):
    return "steps" in options or model.device.type != "cpu"


class Untimed(contextlib.AbstractContextManager):
    def __init__(self, probe):
        self.close, self._flush = probe.close, probe.flush

    def __exit__(self, *_):
        self._flush()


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


def measure(tool, workload, setting, device, repeats):
    """Runs in the child process."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) if device == "auto" else torch.device(device)
    if device is None:
        sys.exit("torch finds no NPU or GPU.")
    runtime = getattr(torch, device.type)
    runtime.set_device(device.index or 0)
    model, work = WORKLOADS[workload](device)

    def run():
        work()
        runtime.synchronize()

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
            recorded.append(timed(run, context, tool == "npu_probe" and is_set_up_first(model, SETTINGS[setting])))
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            for written in folder.glob("*"):
                shutil.rmtree(written)
    base = statistics.median(plain)
    return {"plain": base, "ratio": statistics.median(recorded[1:]) / base, "megabytes": size / 1e6}


def is_installed(tool):
    return importlib.util.find_spec("torch.utils._debug_mode" if tool == "DebugMode" else tool) is not None


def run_child(module, tool, *arguments):
    """The last line of JSON that the module prints."""
    fetched = [vendor.msprobe()] if tool == "msprobe" and not is_installed(tool) else []
    paths = map(str, [Path(__file__).parent.parent, *fetched, *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools")
    parser.add_argument("--workloads")
    parser.add_argument("--device", nargs="?", const="auto", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--peer-repeats", type=int, default=2, help="msprobe takes many seconds a run")
    parser.add_argument("--child", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*options.child[:4], int(options.child[4]))))
        return
    print(f"{'workload':9}{'setting':19}{'tool':11}{'plain ms':>9}{'times':>8}{'MB':>9}")
    on_cpu = options.device == "cpu"
    tools = options.tools.split(",") if options.tools else [tool for tool in TOOLS if on_cpu or is_installed(tool)]
    for workload in (options.workloads or ("train,decode" if on_cpu else "llama1b")).split(","):
        for setting in (name for name, each in SETTINGS.items() if on_cpu or each["task"] != "tensor"):
            for tool in tools:
                if tool == "DebugMode" and setting != "mix statistics":
                    continue  # it has one level, and writes nothing
                repeats = options.peer_repeats if tool == "msprobe" else options.repeats
                child = "--child", tool, workload, setting, options.device, repeats
                found = run_child("benchmarks.overhead", tool, *child)
                figures = f"{found['plain'] * 1e3:9.0f}{found['ratio']:8.2f}{found['megabytes']:9.1f}"
                print(f"{workload:9}{setting:19}{tool:11}{figures}", flush=True)


if __name__ == "__main__":
    main()
