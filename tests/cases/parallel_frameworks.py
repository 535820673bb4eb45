"""Parallel code that others wrote, on two gloo ranks and in one process. Usage: parallel_frameworks.py FOLDER

Each case is recorded in bfloat16 as `<case>`, and in one process as `<case>-alone`; some also with a planted bug.
"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import npu_probe
from tests.monitoring import megatron_shims, megatron_training
from tests.monitoring.megatron_cases import Setup

OPTIONS = {"task": "tensor", "level": "L0"}
GPT = Setup(torch.bfloat16, layers=2, steps=1)
MEGATRON = {
    "tensor": replace(GPT, tensor=2, steps=2),
    "pipeline": replace(GPT, pipeline=2, tied=True),
    "interleaved": replace(GPT, layers=4, pipeline=2, chunks=2),
    "distributed": replace(GPT, layers=1, distributed=True),
    "experts": replace(GPT, layers=1, experts=4, expert=2),
}


def save_llama(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.1, **sizes)
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "weights")


def llama(folder, name, plan=None, has_bug=False, **options):
    """The bug divides one layer's attention scores by their scale, on rank 1."""
    dtype = torch.bfloat16 if plan else torch.float32
    given = {"distributed_config": DistributedConfig(tp_size=2)} if plan == "transformers" else {}
    model = hf.LlamaForCausalLM.from_pretrained(folder / "weights", dtype=dtype, **given)
    for layer in model.model.layers if plan == "torch" else ():
        columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        styles = {path: ColwiseParallel() for path in columns}
        styles |= {path: RowwiseParallel() for path in ("self_attn.o_proj", "mlp.down_proj")}
        parallelize_module(layer, init_device_mesh("cpu", (2,)), styles)
    if has_bug and dist.get_rank() == 1:
        model.model.layers[1].self_attn.scaling **= -1
    ids = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    with npu_probe.capture(model, folder / name, **OPTIONS | options):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()


def megatron(folder, name, setup, has_bug=False, **options):
    """With its own schedule, wrappers and optimizer. The bug reverses what rank 1 gives its last projection."""
    chunks, optimizer, _ = megatron_training.build(setup)
    if has_bug and dist.get_rank() == 1:
        last = chunks[-1].module.module.decoder.layers[-1]
        last.mlp.linear_fc2.register_forward_pre_hook(lambda _, given: given[0].flip(-1))
    with npu_probe.capture(None, folder / name, **OPTIONS | options) as probe:
        for step in range(setup.steps):
            megatron_training.backward(chunks, optimizer, step)
            optimizer.step()
            probe.step()


def on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for has_bug in (False, True):
        for plan in ("torch", "transformers"):
            llama(folder, f"{plan}{'-bug' * has_bug}", plan, has_bug)
    megatron_shims.install()
    for name, setup in MEGATRON.items():
        megatron(folder, name, setup)
        if name in ("tensor", "pipeline"):
            megatron(folder, f"{name}-bug", setup, has_bug=True)
    dist.destroy_process_group()


def main(folder):
    warnings.simplefilter("error", npu_probe.ProbeWarning)
    save_llama(folder)
    torch.multiprocessing.start_processes(on_rank, (folder,), 2, start_method="fork")
    for plan in ("torch", "transformers"):
        llama(folder, f"{plan}-alone")
    llama(folder, "transformers-follower", follow=folder / "transformers")
    dist.init_process_group("gloo", init_method=f"file://{folder}/alone", rank=0, world_size=1)
    megatron_shims.install()
    for name, setup in MEGATRON.items():
        alone = replace(setup, tensor=1, pipeline=1, chunks=None, expert=1)
        megatron(folder, f"{name}-alone", alone)
        if name == "tensor":
            megatron(folder, f"{name}-follower", alone, follow=folder / name)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
