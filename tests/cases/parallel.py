"""One small model under many parallel layouts, on gloo ranks. `run_jobs` records each job; most can hold a bug."""

import contextlib
import functools
import itertools
import json
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import npu_probe
from tests.cases import mutants
from tests.support import environment

VOCABULARY, WIDTH, HIDDEN, LAYERS, BATCH, LENGTH = 50, 24, 40, 3, 12, 8  # three ranks get uneven shards
SITES = ("embed", "blocks.1.norm", "blocks.1.up", "blocks.2.act", "blocks.1.down", "blocks.2", "head")
UPDATED = ("blocks.1.up.weight", "blocks.2.norm.weight")


class Layout(NamedTuple):
    stages: int = 1
    data: int = 1
    tensor: int = 1
    style: str = ""  # "dtensor" and "fsdp" are torch's own; "sequence" adds sequence parallelism to hand-made shards
    splits_batch: bool = True

    @property
    def size(self):
        return self.stages * self.data * self.tensor


LAYOUTS = {
    "single": Layout(),
    "dtensor": Layout(tensor=2, style="dtensor"),
    "megatron": Layout(tensor=2),
    "megatron3": Layout(tensor=3),
    "megatron4": Layout(tensor=4),
    "sequence": Layout(tensor=2, style="sequence"),
    "ddp": Layout(data=2),
    "ddp_dealt": Layout(data=2, style="dealt"),  # in turn, as by DistributedSampler
    "ddp3": Layout(data=3),
    "fsdp": Layout(data=2, style="fsdp", splits_batch=False),
    "fsdp_split": Layout(data=2, style="fsdp"),
    "fsdp4": Layout(data=4, style="fsdp"),
    "ddp_megatron": Layout(data=2, tensor=2),
    "ddp_sequence": Layout(data=2, tensor=2, style="sequence"),
    "fsdp_dtensor": Layout(data=2, tensor=2, style="fsdp dtensor"),
    "pipeline": Layout(stages=2),
    "pipeline3": Layout(stages=3),
    "pipeline_megatron": Layout(stages=2, tensor=2),
    "pipeline_ddp": Layout(stages=2, data=2),
}


class Job(NamedTuple):
    layout: str
    bug: str = ""  # one of those below, or a fault of the mutation sweep
    site: str = ""  # the module or parameter that has it
    task: str = "tensor"
    level: str = "L0"
    dtype: str = "float32"
    rank: int | None = None  # the only one with the sweep's fault
    is_gated: bool = False  # gate and up are fused in one weight
    micro_batches: int = 1
    steps: int = 2

    @property
    def name(self):
        return "-".join(map(str, self))

    @property
    def reference(self):
        """The same in one process, healthy and in float32."""
        return self._replace(layout="single", bug="", site="", dtype="float32", rank=None)


def layers_of(stage, layout):
    return torch.arange(LAYERS).tensor_split(layout.stages)[stage].tolist()


def stage_of(path, layout):
    layer = {"embed": 0, "head": LAYERS - 1}.get(path)
    layer = int(path.split(".")[1]) if layer is None else layer
    return next(stage for stage in range(layout.stages) if layer in layers_of(stage, layout))


class Gate(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, is_gated):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN * (1 + is_gated))
        self.act = Gate() if is_gated else nn.GELU()
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, is_gated):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(is_gated) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks:
            x = block(x)
        return self.head(x) if self.head else x


# Tensor parallelism by hand


class Exchange(torch.autograd.Function):
    """One function of a tensor in forward, and another of its gradient."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.function = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.function(gradient), None, None


class Group:
    """The ranks that share a batch. With `splits_sequence`, each holds its own tokens between the layers."""

    def __init__(self, mesh, splits_sequence):
        self.group, self.rank, self.size = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        self.splits_sequence = splits_sequence

    def own(self, x, dim):
        return x.tensor_split(self.size, dim)[self.rank].contiguous().clone()

    def summed(self, x):
        dist.all_reduce(x := x.contiguous().clone(), group=self.group)
        return x

    def gathered(self, x, dim, size):
        whole = x.new_zeros(*x.shape[:dim], size, *x.shape[dim + 1 :])
        whole.tensor_split(self.size, dim)[self.rank].copy_(x)
        return self.summed(whole)

    def _spread(self, x):
        return self.gathered(x, 1, LENGTH) if self.splits_sequence else x.clone()

    def _reduced(self, x):
        return self.own(self.summed(x), 1) if self.splits_sequence else self.summed(x)

    def enter(self, x):
        return Exchange.apply(x, self._spread, self._reduced)

    def leave(self, x):
        return Exchange.apply(x, self._reduced, self._spread)


class Column(nn.Module):
    def __init__(self, linear, group, bug, blocks=1, gathers=False):
        super().__init__()
        self.group, self.bug, self.gathers = group, bug, gathers
        self.weight, self.bias = (
            nn.Parameter(torch.cat([group.own(block, 0) for block in whole.detach().chunk(blocks)]))
            for whole in (linear.weight, linear.bias)
        )

    def forward(self, input):
        group = self.group
        y = F.linear(input if self.bug == "grad" else group.enter(input), self.weight, self.bias)
        if self.gathers:
            return Exchange.apply(y, lambda x: group.gathered(x, 2, VOCABULARY), lambda x: group.own(x, 2))
        return y


class Row(nn.Module):
    def __init__(self, linear, group, bug):
        super().__init__()
        self.group, self.bug = group, bug
        self.weight, self.bias = nn.Parameter(group.own(linear.weight.detach(), 1)), linear.bias

    def forward(self, input):
        if self.bug == "bias":
            return self.group.leave(F.linear(input, self.weight, self.bias))
        y = F.linear(input, self.weight)
        return (y if self.bug == "reduce" else self.group.leave(y)) + self.bias


class Vocabulary(nn.Module):
    def __init__(self, embedding, group):
        super().__init__()
        self.group, self.weight = group, nn.Parameter(group.own(embedding.weight.detach(), 0))
        self.first = int(group.own(torch.arange(VOCABULARY), 0)[0])

    def forward(self, input):
        own = (input - self.first).clamp(0, len(self.weight) - 1)
        return self.group.leave(F.embedding(own, self.weight) * (own == input - self.first)[..., None])


def shard_by_hand(model, group, job):
    bugs = {job.site: job.bug}
    model.embed, model.head = Vocabulary(model.embed, group), Column(model.head, group, None, gathers=True)
    for number, block in enumerate(model.blocks):
        blocks = 1 if bugs.get(f"blocks.{number}.up") == "unfused" else 1 + job.is_gated
        block.up = Column(block.up, group, bugs.get(f"blocks.{number}.up"), blocks)
        block.down = Row(block.down, group, bugs.get(f"blocks.{number}.down"))


# Training


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _on_shard(kernel, x, *site):
    result = kernel(_local(x), *site)
    if isinstance(x, DTensor):
        return DTensor.from_local(result, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    return result


class Trainer:
    """One rank's part of a job."""

    def __init__(self, job):
        self.job, self.layout = job, LAYOUTS[job.layout]
        layout, self.rank = self.layout, dist.get_rank() if dist.is_initialized() else 0
        self.mesh = layout.size > 1 and _mesh(layout[:3])
        self.stage, self.part, _ = self.mesh.get_coordinate() if self.mesh else (0, 0, 0)
        torch.manual_seed(0)
        self.model = model = Net(job.is_gated).to(getattr(torch, job.dtype))
        self._misload()
        if "dtensor" in layout.style:
            for block in model.blocks:
                parallelize_module(block, self.mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        elif layout.tensor > 1:
            shard_by_hand(model, Group(self.mesh["tensor"], layout.style == "sequence"), job)
        for number, path in enumerate(SITES):
            mutants.add_site(
                model, path, functools.partial(_on_shard, mutants.unseen if number % 2 else mutants.operator)
            )
        if "fsdp" in layout.style:
            for module in (*model.blocks, model):
                fully_shard(module, mesh=self.mesh["data"])
        if job.bug == "sum":
            weight = model.get_submodule(job.site).weight
            weight.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(2), None)[1])
        updated = {name: model.get_parameter(name) for name in UPDATED}
        self._keep_own_stage()
        self.is_ddp = layout.size == layout.data > 1 and "fsdp" not in layout.style
        self.run = nn.parallel.DistributedDataParallel(model) if self.is_ddp else model
        own = {name: _local(p.detach()) for name, p in updated.items() if any(p is each for each in model.parameters())}
        self.optimizer = mutants.with_update_sites(torch.optim.AdamW, own)(model.parameters(), 1e-2, foreach=False)

    def _misload(self):
        """The second half of a weight is a copy of the first, or the two are swapped."""
        if self.job.bug in ("shard", "swapped"):
            weight = self.model.get_submodule(self.job.site).weight.data
            first, second = weight.chunk(2)
            weight.copy_(torch.cat([first if self.job.bug == "shard" else second, first]))

    def _keep_own_stage(self):
        model, stages = self.model, self.layout.stages
        model.blocks = nn.ModuleList(model.blocks[number] for number in layers_of(self.stage, self.layout))
        model.embed = model.embed if self.stage == 0 else None
        model.head = model.head if self.stage == stages - 1 else None

    def step(self, ids):
        if self.layout.splits_batch:
            part, count = 0 if self.job.bug == "sampler" else self.part, self.layout.data
            ids = ids[part::count] if self.layout.style == "dealt" else ids.chunk(count)[part]
        passes = [self._forward(each) for each in ids.chunk(self.job.micro_batches)] if self.layout.stages > 1 else []
        for each in passes or map(self._forward, ids.chunk(self.job.micro_batches)):
            self._backward(*each)
        self._reduce_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _received(self, rows, offset):
        tensor = torch.empty(rows, LENGTH, WIDTH, dtype=getattr(torch, self.job.dtype))
        dist.recv(tensor, self.rank + offset * self.layout.data * self.layout.tensor)
        return tensor

    def _send(self, tensor, offset):
        tensor = tensor.roll(1, 1) if self.job.bug == "transit" and offset > 0 else tensor
        dist.send(tensor.detach().contiguous(), self.rank + offset * self.layout.data * self.layout.tensor)

    def _forward(self, ids):
        given = self._received(len(ids), -1).requires_grad_() if self.stage else ids
        result = self.run(given)
        if self.stage < self.layout.stages - 1:
            self._send(result, 1)
        return ids, given, result

    def _backward(self, ids, given, result):
        if self.stage < self.layout.stages - 1:
            result.backward(self._received(len(ids), 1))
        else:
            (
                F.cross_entropy(result.flatten(0, 1).float(), ids.roll(1, 1).flatten()) / self.job.micro_batches
            ).backward()
        if self.stage:
            self._send(torch.zeros_like(given) if given.grad is None else given.grad, -1)

    def _reduce_gradients(self):
        """What no wrapper does: the mean over the batch's parts, and the sum over those of the sequence."""
        layout = self.layout
        for name, parameter in self.model.named_parameters():
            if parameter.grad is None or (self.job.bug == "unsynced" and name.startswith(self.job.site)):
                continue
            if layout.style == "sequence" and (".norm." in name or name.endswith("down.bias")):
                dist.all_reduce(parameter.grad, group=self.mesh["tensor"].get_group())
            if layout.data > 1 and not (self.is_ddp or "fsdp" in layout.style):
                dist.all_reduce(parameter.grad, group=self.mesh["data"].get_group())
                parameter.grad /= layout.data


_meshes = {}


def _mesh(shape):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("stage", "data", "tensor"))
    return _meshes[shape]


def record(job, path, **options):
    trainer, fault = Trainer(job), mutants.FAULTS.get(job.bug)
    is_faulty = fault is not None and job.rank in (None, trainer.rank)
    batches = torch.randint(VOCABULARY, (job.steps, BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    with (
        mutants.fault_at(job.site, fault) if is_faulty else contextlib.nullcontext(),
        npu_probe.capture(trainer.model, path, task=job.task, level=job.level, **options) as probe,
    ):
        for ids in batches:
            trainer.step(ids)
            probe.step()
    return path


def _on_rank(rank, size, jobs, folder):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    if size > 1:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store{size}", rank=rank, world_size=size)
    for job in jobs:
        record(job, folder / job.name)
    if size > 1:
        dist.barrier()
        dist.destroy_process_group()


def run_jobs(jobs, folder):
    """Records those that the folder lacks, each under its name. It forks, so call it in a fresh process."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    jobs = sorted(
        {job for job in jobs if not (folder / job.name).exists()}, key=lambda j: (-LAYOUTS[j.layout].size, j.name)
    )
    for store in folder.glob("store*"):
        store.unlink()
    if ranks := [job for job in jobs if job.layout != "single"]:
        torch.optim.AdamW([torch.zeros(1)]).step()  # its imports are then shared by the ranks
    # Each world size has processes of its own, because DTensor's caches outlive a process group.
    for size, group in itertools.groupby(ranks, lambda job: LAYOUTS[job.layout].size):
        torch.multiprocessing.start_processes(_on_rank, (size, list(group), folder), size, start_method="fork")
    for job in jobs[len(ranks) :]:
        record(job, folder / job.name)


def record_apart(jobs, folder):
    """`run_jobs` with each job's reference, in a process of its own."""
    listed = json.dumps([*jobs, *(job.reference for job in jobs)])
    variables = environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", "tests.cases.parallel", str(folder)]
    done = subprocess.run(command, input=listed, env=variables, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


if __name__ == "__main__":
    run_jobs([Job(*fields) for fields in json.load(sys.stdin)], sys.argv[1])
