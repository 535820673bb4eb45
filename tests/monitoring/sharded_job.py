"""Monitors DDP and FSDP2 on two ranks. Usage: sharded_job.py FOLDER"""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import npu_probe
from npu_probe.config import QUANTITIES
from tests.monitoring.training import loss_of, mlp

STEPS, CLIP, FAULTY_STEP = 10, 0.3, 7


def train(strategy, name=None, factor=1.0, **options):
    """Returns this rank's bits, and how many collectives ran."""
    model = mlp()
    layer = model[2]
    if strategy == "fsdp":
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def tamper(module, *_):
        if step == FAULTY_STEP and rank == 1:
            module.weight.register_hook(lambda grad: grad * factor if step == FAULTY_STEP else grad)

    layer.register_forward_pre_hook(tamper)
    first = dist.group.WORLD._get_sequence_number_for_group()
    monitor = name and npu_probe.monitor(model, optimizer, folder / f"{strategy}-{name}", **options)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step, slice(8 * rank, 8 * rank + 8)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    if monitor:
        monitor.close()
    local = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
    return [each.tolist() for each in local], dist.group.WORLD._get_sequence_number_for_group() - first


if __name__ == "__main__":
    warnings.simplefilter("error", npu_probe.ProbeWarning)
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for strategy in ("ddp", "fsdp"):
        plain = train(strategy)
        assert plain[1] > 0
        assert train(strategy, "all", quantities=QUANTITIES) == plain
        assert train(strategy, "alone", ranks=[1]) == plain
        for name, factor in {"spike": 1e3, "nonfinite": torch.nan}.items():
            train(strategy, name, factor)
        train(strategy, "local", torch.nan, quantities="grad,local_grad")
    dist.barrier()
    dist.destroy_process_group()
