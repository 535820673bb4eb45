"""On two gloo ranks, a small Llama decodes and a regression trains. Usage: parallel_inputs.py FOLDER"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import npu_probe
from tests.cases import token_layouts

SITE = "model.layers.1.mlp.up_proj"
NORM = "model.layers.1.input_layernorm"
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")
IDS = torch.randint(1, 256, (4, 8), generator=torch.Generator().manual_seed(2))
SAMPLES = torch.randn(64, 16, generator=torch.Generator().manual_seed(3)).bfloat16()


def sharded(dtype):
    model, mesh = token_layouts.language_model(dtype), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        styles = {path: ColwiseParallel() for path in COLUMNS} | {path: RowwiseParallel() for path in ROWS}
        parallelize_module(layer, mesh, styles)
    return model


def scale_in_decode(module, factor):
    forward = module.forward
    module.forward = lambda x: forward(x) * (factor if x.shape[1] == 1 else 1)


def record(model, path, layout, by_step=False, **options):
    with npu_probe.capture(model, path, **{"task": "tensor", "level": "L0"} | options) as probe:
        token_layouts.run(layout, model, probe.step if by_step else lambda: None)
    return path


def infer(path, ids):
    model = token_layouts.language_model()
    with torch.no_grad(), npu_probe.capture(model, path, task="tensor", level="L0"):
        model(ids, use_cache=False)
    return path


class Regression(nn.Module):
    """It gives only its loss, which a sample more or less hardly moves."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)

    def forward(self, x):
        return self.up(x).square().mean()


def regression():
    torch.manual_seed(0)
    return Regression().bfloat16()


def fit(model, path, samples, trains=True, rate=0.1, factor=1, task="tensor", **options):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with torch.set_grad_enabled(trains), npu_probe.capture(model, path, task=task, level="L0", **options):
        loss = model(samples)
        if trains:
            (loss * factor).backward()
            optimizer.step()
    return path


def on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    record(sharded(torch.float32), folder / "healthy", "decode")
    record(sharded(torch.bfloat16), folder / "by_step", "decode", by_step=True)
    record(sharded(torch.float32), folder / "tokens", "decode", task="tokens")
    for name, factor in (("gross", 2), ("small", 1.04)):
        model = sharded(torch.bfloat16)
        scale_in_decode(model.get_submodule(SITE), factor if rank else 1)
        record(model, folder / name, "decode", by_step=True)
    for name in ("eps0", "eps1"):
        model = sharded(torch.bfloat16)
        model.get_submodule(NORM).variance_epsilon *= 10 if name == f"eps{rank}" else 1
        record(model, folder / name, "right")
    model = sharded(torch.bfloat16)
    scale_in_decode(model.lm_head, 1 if rank else 2)
    record(model, folder / "replica", "decode")
    infer(folder / "whole_batch", IDS.chunk(2)[rank])
    infer(folder / "lost_sequence", IDS.chunk(2)[rank][rank:])
    for task in ("tensor", "statistics"):
        model = regression()
        parallelize_module(model, init_device_mesh("cpu", (2,)), {"up": ColwiseParallel(output_layouts=Replicate())})
        fit(model, folder / f"gathered_{task}", SAMPLES, trains=False, task=task)
    fit(DistributedDataParallel(regression()), folder / "all_samples", SAMPLES.chunk(2)[rank])
    fit(DistributedDataParallel(regression()), folder / "lost_sample", SAMPLES.chunk(2)[rank][rank:])
    fit(DistributedDataParallel(regression()), folder / "rate", SAMPLES.chunk(2)[rank], rate=0.1 + 0.02 * rank)
    fit(DistributedDataParallel(regression()), folder / "doubled", SAMPLES.chunk(2)[rank], factor=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("error", npu_probe.ProbeWarning)
    torch.multiprocessing.start_processes(on_rank, (Path(sys.argv[1]).resolve(),), 2, start_method="fork")
