"""A small training run with a bug to choose, for docs/guide/symptoms.md. It knows nothing of npu_probe."""

import argparse
import ctypes
import os

import torch
from torch import nn

BUGS = ("eps", "nan", "compiled", "clipping", "spike", "overrun", "reduction")


@torch.library.custom_op("example::clear", mutates_args=("scratch",))
def clear(scratch: torch.Tensor, count: int) -> None:
    ctypes.memset(scratch.data_ptr(), 0, count * scratch.itemsize)


class Block(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.norm = nn.LayerNorm(16, eps=1e-2 if bug == "eps" else 1e-5)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if self.bug == "nan":
            hidden = hidden.sqrt()
        if self.bug == "compiled" and torch.compiler.is_compiling():
            hidden = hidden.clamp(max=0.5)
        return x + self.down(hidden.tanh())


class Model(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.blocks = nn.Sequential(Block(None), Block(bug), Block(None))
        pool = torch.ones(20)  # as an allocator would, it puts two tensors side by side
        self.scratch, self.cleared = pool[:4], 6 if bug == "overrun" else 0
        self.register_buffer("gain", pool[4:])

    def forward(self, x):
        if self.cleared:
            clear(self.scratch, self.cleared)
        return self.blocks(x) * self.gain


def split_weights(model, bug):
    from torch.distributed.tensor import Partial, Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for number, block in enumerate(model.blocks):
        result = Partial() if (bug, number) == ("reduction", 1) else Replicate()
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=result)})
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bug", choices=BUGS)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--compile", metavar="BACKEND")
    parser.add_argument("--tensor-parallel", action="store_true", help="in the place of DDP, under torchrun")
    options, rank = parser.parse_args(), int(os.environ.get("RANK", "0"))
    torch.manual_seed(0)
    model = run = Model(options.bug)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        run = (
            split_weights(model, options.bug) if options.tensor_parallel else nn.parallel.DistributedDataParallel(model)
        )
    if options.compile:
        run = torch.compile(run, backend=options.compile)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 if options.tensor_parallel else 1 + rank)
    for step in range(options.steps):
        x = torch.randn(8, 16)
        optimizer.zero_grad()
        (run(x) - x.sin()).square().mean().backward()
        if options.bug == "spike" and step == 40:
            model.blocks[1].up.weight.grad *= 100
        if options.bug == "clipping" and rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
