"""Parallel code that others wrote, on two gloo ranks and in one process. Usage: parallel_frameworks.py FOLDER

Each case is recorded in bfloat16 as `<case>` and with a planted bug as `<case>-bug`; its reference in float32.
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import npu_probe
from tests.monitoring import megatron_shims, megatron_training
from tests.monitoring.megatron_cases import Setup

OPTIONS = {"task": "tensor", "level": "L0"}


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


def megatron(folder, name, has_bug=False, **layout):
    """Two micro-batches through Megatron's own schedule. The bug reverses what rank 1 gives its last projection."""
    options = {"follow": layout.pop("follow")} if "follow" in layout else {}
    setup = Setup(torch.bfloat16 if layout else torch.float32, layers=2, **layout)
    (model,) = megatron_training.bare_chunks(setup)
    model.bfloat16().to(setup.dtype)
    model.config.finalize_model_grads_func = None
    if has_bug and dist.get_rank() == 1:
        model.decoder.layers[-1].mlp.linear_fc2.register_forward_pre_hook(lambda _, given: given[0].flip(-1))
    with npu_probe.capture(model, folder / name, **OPTIONS | options):
        get_forward_backward_func()(
            forward_step_func=lambda data, model: (
                megatron_training.token_losses(model, next(data)),
                lambda losses: (losses.mean(), {}),
            ),
            data_iterator=iter(megatron_training.batches(0)),
            model=[model],
            num_microbatches=2,
            seq_length=megatron_training.LENGTH,
            micro_batch_size=2,
        )
        torch.optim.SGD(model.parameters(), lr=0.5).step()


def on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for has_bug in (False, True):
        for plan in ("torch", "transformers"):
            llama(folder, f"{plan}{'-bug' * has_bug}", plan, has_bug)
    megatron_shims.install()
    for way in ("tensor", "pipeline"):
        for has_bug in (False, True):
            megatron(folder, f"megatron_{way}{'-bug' * has_bug}", has_bug, **{way: 2})
    dist.destroy_process_group()


def main(folder):
    warnings.simplefilter("error", npu_probe.ProbeWarning)
    save_llama(folder)
    torch.multiprocessing.start_processes(on_rank, (folder,), 2, start_method="fork")
    llama(folder, "llama")
    dist.init_process_group("gloo", init_method=f"file://{folder}/alone", rank=0, world_size=1)
    megatron_shims.install()
    megatron(folder, "megatron")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
