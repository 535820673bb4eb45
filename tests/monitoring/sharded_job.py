"""Monitors DDP and FSDP2 on two ranks, for test_sharded.py. Usage: sharded_job.py FOLDER"""

import contextlib
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import npu_probe
from npu_probe.config import QUANTITIES
from npu_probe.recording.shims.internals import FSDP_REDUCTION
from tests.monitoring.deepspeed_training import MICRO_BATCHES, Model, adam
from tests.monitoring.ranks import collectives

STEPS, CLIP, FAULTY_STEP, VICTIM = 10, 0.1, 7, "down.weight"
# "eager" reduces after each micro-batch, and the others after the last one.
STRATEGIES = ("ddp", "ddp-eager", "fsdp", "fsdp-eager", "fsdp-bf16")


def build():
    torch.manual_seed(0)
    return Model()


def tokens(step, rank):
    return torch.randint(11, (MICRO_BATCHES, 16), generator=torch.Generator().manual_seed(2 * step + rank))


def whole_tensors(model, optimizer):
    """By parameter and quantity, as torch itself gathers them."""
    found = {}
    for name, parameter in model.named_parameters():
        state = optimizer.state.get(parameter, {})
        own = {"grad": parameter.grad, "param": parameter, **{key: state.get(key) for key in ("exp_avg", "exp_avg_sq")}}
        found |= {(name, key): each for key, each in own.items() if each is not None and parameter.requires_grad}
    return {key: (t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for key, t in found.items()}


def distribute(module, strategy):
    if strategy == "unsynchronised":
        return module
    if strategy.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if strategy == "fsdp-bf16" else MixedPrecisionPolicy()
    for each in (module.up, module.down, module):
        fully_shard(each, mesh=mesh, mp_policy=policy)
    return module


def reducing(model, wanted):
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return contextlib.nullcontext() if wanted else model.no_sync()
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(wanted)
    return contextlib.nullcontext()


def installed(model, optimizer):
    owners = (optimizer, torch.amp.GradScaler, nn.Module, nn.utils, nn.utils.clip_grad, sys.modules[FSDP_REDUCTION[0]])
    functions = [{name: id(each) for name, each in vars(owner).items() if callable(each)} for owner in owners]
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [kind for p in model.parameters() for kind in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    hooks += [kind for module in model.modules() for kind in (module._forward_pre_hooks, module._forward_hooks)]
    return functions, [list(kind or ()) for kind in hooks]


def train(strategy, name=None, factor=1.0, **options):
    model = distribute(module := build(), strategy)
    optimizer = adam(module)

    def tamper(layer, *_):
        if (step, rank, index) == (FAULTY_STEP, 1, 0) and factor != 1:
            layer.weight.register_hook(lambda grad: grad * factor if step == FAULTY_STEP else grad)

    module.down.register_forward_pre_hook(tamper)
    before, count = installed(model, optimizer), collectives()
    path = folder / f"{strategy}-{name}"
    with npu_probe.monitor(model, optimizer, path, **options) if name else contextlib.nullcontext():
        for step in range(STEPS):
            optimizer.zero_grad()
            for index, batch in enumerate(tokens(step, rank)):
                with reducing(model, strategy.endswith("eager") or index == MICRO_BATCHES - 1):
                    (model(batch) / MICRO_BATCHES).backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
    return {
        "collectives": collectives() - count,
        "restored": installed(model, optimizer) == before,
        "whole": whole_tensors(module, optimizer) | {"rng": torch.get_rng_state()},
    }


if __name__ == "__main__":
    warnings.simplefilter("error", npu_probe.ProbeWarning)
    folder, facts = Path(sys.argv[1]), {}
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for strategy in STRATEGIES:
        facts[strategy] = {"off": train(strategy), "on": train(strategy, "all", quantities=QUANTITIES)}
    for strategy in ("ddp", "fsdp"):
        facts[strategy]["alone"] = train(strategy, "alone", ranks=[1])
        for name, factor in {"spike": 1e3, "nonfinite": torch.nan}.items():
            train(strategy, name, factor)
        train(strategy, "local", torch.nan, quantities="grad,local_grad")
    train("unsynchronised", "all")
    torch.save(facts, folder / f"facts{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
