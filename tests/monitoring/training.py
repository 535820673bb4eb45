"""Small training runs for the monitor's tests."""

import torch
from torch import nn

import npu_probe


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 3))


def loss_of(model, step, rows=slice(None)):
    x = torch.randn(16, 7, generator=torch.Generator().manual_seed(step))[rows].to(next(model.parameters()).device)
    return (model(x) - x[:, :3].sin()).square().mean()


def train(model, optimizer, steps=3, tamper=None, clip=None):
    """`tamper(step)` runs between backward and the update."""
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        if tamper is not None:
            tamper(step)
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def monitored(folder, model, optimizer, run=train, **options):
    with npu_probe.monitor(model, optimizer, folder, **options):
        run(model, optimizer)
    return npu_probe.load(folder)


def metrics(run, step, rank=None):
    return {record.name: record for record in run.records(step=step, rank=rank)}


def bits(model, optimizer):
    state = [value for each in optimizer.state.values() for value in each.values() if isinstance(value, torch.Tensor)]
    tensors = [*model.parameters(), *state, torch.get_rng_state()]
    return [tensor.detach().reshape(-1).view(torch.uint8).tolist() for tensor in tensors]
