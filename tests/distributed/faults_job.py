"""Data-parallel training on two ranks, healthy and with faults. Run by torchrun, with a folder to fill."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import npu_probe


class Root(nn.Module):
    poisoned = False

    def forward(self, x):
        return (x - 9 if self.poisoned else x.abs() + 1).sqrt()


def train(folder, fault, level):
    rank = dist.get_rank()
    torch.manual_seed(rank if fault == "init" else 0)
    model = nn.Sequential(nn.Linear(8, 8), Root(), nn.Linear(8, 2))
    by_hand = fault in ("by hand", "missing", "init", "nan", "no optimizer", "collective")
    wrapped = model if by_hand else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(10 + rank)
    with npu_probe.capture(model, folder / f"{fault}-{level}", level=level) as probe:
        for step in range(3):
            model[1].poisoned = fault == "nan" and (step, rank) == (1, 1)
            optimizer.zero_grad()
            wrapped(torch.randn(4, 8)).square().sum().backward()
            for name, parameter in model.named_parameters() if by_hand else ():
                if (fault, step, name) != ("missing", 1, "2.weight"):
                    dist.all_reduce(parameter.grad)
            if fault == "clip" and (step, rank) == (2, 0):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if fault == "collective" and step == 1:
                dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
            if fault == "no optimizer":
                for parameter in model.parameters():
                    parameter.data -= 0.01 * parameter.grad
            else:
                optimizer.step()
            probe.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for fault in ("ddp", "by hand", "no optimizer", "missing", "clip", "init", "nan", "collective"):
        for level in ("L0", "mix"):
            train(Path(sys.argv[1]), fault, level)
    dist.destroy_process_group()
