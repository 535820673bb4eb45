"""Runs that either tool records. As a script, it has the real msprobe do so: msprobe_runs.py MODEL TASK LEVEL"""

import contextlib
import json
import sys
from pathlib import Path

import torch
import transformers

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
VICTIMS = {"llama": "model.layers.1.mlp.up_proj", "gpt2": "transformer.h.1.mlp.c_fc"}
FAULTS = {
    "healthy": lambda y: y,
    "scaled": lambda y: y * 1.2,
    "swapped": lambda y: y.flip(0),
    "nan": lambda y: y.sqrt(),
    "gradient": lambda y: 2 * y - y.detach(),
    "bf16": lambda y: y,  # last, since it rounds the weights
}


def build(name):
    torch.manual_seed(0)
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=48))
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)).eval()


def run_cases(name, recording):
    """`recording(model, case)` is a context manager."""
    model = build(name)
    victim = model.get_submodule(VICTIMS[name])
    forward, tokens = victim.forward, torch.randint(64, (2, 8))
    for case, fault in FAULTS.items():
        victim.forward = lambda x, fault=fault: fault(forward(x))
        model.to(torch.bfloat16 if case == "bf16" else torch.float32).zero_grad()
        with recording(model, case):
            model(tokens, labels=tokens, use_cache=False).loss.backward()


if __name__ == "__main__":
    from msprobe.pytorch import PrecisionDebugger

    name, task, level = sys.argv[1:]
    debugger = PrecisionDebugger(task=task, level=level, dump_path="steps")

    @contextlib.contextmanager
    def as_a_dump_of_its_own(model, case):
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()
        (step,) = Path("steps").glob("step*/*/dump.json")
        Path(case, "step0").mkdir(parents=True)
        moved = step.parent.rename(Path(case, "step0", "rank0")) / "dump.json"
        content = json.loads(moved.read_text())
        content["dump_data_dir"] = content["dump_data_dir"] and str(moved.parent.resolve() / "dump_tensor_data")
        moved.write_text(json.dumps(content))

    run_cases(name, as_a_dump_of_its_own)
