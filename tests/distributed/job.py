"""One torchrun job that records every dump which the tests beside it read. Usage: job.py FOLDER"""

import gc
import sys
import time
import warnings
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import npu_probe

STRATEGIES = ("ddp", "fsdp", "tp")
LEVELS = ("L0", "L1", "mix")
TASKS = ("statistics", "tensor")


class Activation(nn.Module):
    faulty = None

    def forward(self, x):
        return x.tanh() if Activation.faulty is self else x.sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(7, 12), Activation(), nn.Linear(12, 7)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 3)  # 3 and 7 rows make uneven shards

    def forward(self, x):
        return self.head(self.blocks(x))


def build(strategy):
    torch.manual_seed(0)
    model = Model()
    for block in model.blocks:
        if strategy == "fsdp":
            fully_shard(block, mesh=mesh)
        elif strategy == "tp":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if strategy == "fsdp":
        fully_shard(model, mesh=mesh)
    return model, nn.parallel.DistributedDataParallel(model) if strategy == "ddp" else model


def double_gradient(module, inputs, output):
    output.grad_fn.register_hook(lambda gradients, _: (2 * gradients[0],))


def double_in_place(parameter):
    parameter.grad.mul_(2)


def train(strategy, name=None, bug=None, named=True, autocast=False, **options):
    """Returns the bits of the losses and of the final weights."""
    model, wrapped = build(strategy)
    Activation.faulty = {("forward", 1): model.blocks[1].act, ("two", 0): model.blocks[1].act}.get((bug, rank))
    if (bug, rank) == ("two", 1):
        Activation.faulty = model.blocks[0].act
    if (bug, rank) == ("backward", 1):
        model.blocks[1].act.register_forward_hook(double_gradient)
    if bug == "gradient":
        model.blocks[1].up.weight.register_post_accumulate_grad_hook(double_in_place)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    torch.manual_seed(1 if strategy == "tp" else 1 + rank)
    batches, seen = torch.randn(2, 4, 7), []
    probe = name and npu_probe.capture(wrapped if named else None, folder / name, **options)
    for batch in batches:
        with torch.autocast("cpu", enabled=autocast):
            seen.append(wrapped(batch).float().square().mean())
        seen[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        if probe:
            probe.step()
    if probe:
        probe.close()
    seen += [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
    return [each.detach().numpy().tobytes() for each in seen]


def be_late():
    if rank == 1:
        time.sleep(0.15)


def mine(size=4):
    return torch.full((size,), rank + 1.0)


def late_results():
    with npu_probe.capture(folder / "late", task="tensor") as probe:
        be_late()
        dist.all_reduce(x := mine())
        x.mul_(2)
        probe.step()
        be_late()
        work = dist.all_reduce(x := mine(), async_op=True)
        work.wait()
        x.mul_(2)
        probe.step()
        be_late()
        functional.all_reduce(mine(), "sum", dist.group.WORLD).mul(2)
        probe.step()
        be_late()
        work = dist.all_reduce(mine(), async_op=True)
        work.get_future().then(lambda done: done.value()[0].div_(2)).wait()
        probe.step()
        be_late()
        unwaited = functional.all_reduce(mine(), "sum", dist.group.WORLD)
    unwaited.wait()


def every_kind():
    with npu_probe.capture(folder / "kinds", task="tensor", steps=[1]) as probe:
        dist.all_reduce(mine())
        dist.barrier()
        probe.step()
        dist.broadcast(mine() if rank == 1 else torch.empty(4), src=1)
        dist.all_gather([torch.empty(4), torch.empty(4)], mine())
        dist.all_gather_into_tensor(torch.empty(2), mine(1))
        dist.reduce_scatter_tensor(torch.empty(2), mine())
        dist.all_to_all_single(torch.empty(2), mine(2))
        dist.reduce(mine(), dst=0)
        be_late()
        if rank == 1:
            dist.send(mine(), dst=0)
        else:
            dist.recv(torch.empty(4), src=1)
        dist.barrier()
        dist.all_reduce(mine(), op=dist.ReduceOp.MAX)


def abandoned():
    with npu_probe.capture(folder / "abandoned"):
        references = []
        for _ in range(5):
            dist.all_reduce(x := mine(), async_op=True)
            references.append(weakref.ref(x.untyped_storage()))
        del x
        for _ in range(2):  # each of gloo's threads keeps its last work
            dist.barrier()
        for _ in range(100):
            gc.collect(0)
            if not any(reference() for reference in references):
                break
            time.sleep(0.05)
        else:
            raise AssertionError("the tensors of finished collectives are still alive")


def in_flight():
    """Rank 1 joins only once rank 0 has closed its capture, so waiting for the result would hang."""
    store = dist.FileStore(str(folder / "store"), 2)
    if rank == 1:
        store.wait(["closed"], timedelta(seconds=60))
    with npu_probe.capture(folder / "in_flight", ranks=[0]):
        work = dist.all_reduce(x := mine(), async_op=True)
    store.set("closed", "")
    work.wait()
    assert x.tolist() == [3.0] * 4


def placements():
    whole = torch.arange(35.0).reshape(7, 5).sin()
    values = [distribute_tensor(whole, mesh, [each]) for each in (Shard(0), Shard(1), Replicate())]
    values += [DTensor.from_local(whole.clone(), mesh, [Partial()]), whole]
    identity = nn.Identity()
    for level in ("L0", "mix"):
        with npu_probe.capture(identity, folder / f"placements-{level}", level=level):
            for value in values:
                identity(value + value)


if __name__ == "__main__":
    warnings.simplefilter("error", npu_probe.ProbeWarning)
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, mesh, wait = dist.get_rank(), init_device_mesh("cpu", (2,)), dist.Work.wait
    for strategy in STRATEGIES:
        bits = train(strategy)
        for level in LEVELS:
            for task in TASKS:
                assert train(strategy, f"{strategy}-{level}-{task}", level=level, task=task) == bits, (strategy, level)
            assert train(strategy, f"{strategy}-{level}-again", level=level, named=False) == bits
            for phase in ("forward", "backward"):
                train(strategy, f"{strategy}-{level}-{phase}", bug=phase, level=level)
        train(strategy, f"{strategy}-autocast", autocast=True)
        assert train(strategy, f"{strategy}-alone", ranks=[0]) == bits
    train("ddp", "two-bugs", bug="two")
    for level in ("L0", "mix"):
        train("fsdp", f"fsdp-{level}-gradient", bug="gradient", level=level)
    for case in (late_results, every_kind, abandoned, in_flight, placements):
        case()
    assert dist.Work.wait is wait
    dist.barrier()
    dist.destroy_process_group()
