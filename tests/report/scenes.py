"""Small runs that fill each view of the report. Each records into a folder, and gives the command's arguments."""

import copy
import itertools
import os
from collections import OrderedDict
from unittest import mock

import torch
from torch import nn

import npu_probe
from examples import port as ported
from examples import rollout as decoding
from tests.monitoring.training import mlp, monitored, train
from tests.report.support import Apply

SPIKE = 23


class Attention(nn.Module):
    """`bug` scales the queries of the last three tokens."""

    def __init__(self, bug=1.0):
        super().__init__()
        self.bug, self.q, self.act, self.out = [bug], nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (8, 8)).transpose(1, 2).contiguous()
        q[:, :, -3:] = q[:, :, -3:] * self.bug[0]
        return self.out(self.act(self.act(q)).transpose(1, 2).flatten(2))


class CausalAttention(nn.Module):
    """With the same bug, written through a transposed view."""

    def __init__(self, bug=1.0):
        super().__init__()
        self.bug, self.q, self.out = bug, nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        q = self.q(x).view(2, 64, 8, 8).transpose(1, 2)
        q[:, :, -3:] = q[:, :, -3:] * self.bug
        scores = (q @ q.mT / 8).masked_fill(torch.ones(64, 64, dtype=torch.bool).triu(1), -torch.inf)
        return self.out((scores.softmax(-1) @ q).transpose(1, 2).flatten(2))


def slices(folder):
    """Three steps of training in bfloat16 against float32, with clipping. The bug begins in the second."""
    for name, dtype, bug in (("target", torch.bfloat16, 3.0), ("reference", torch.float32, 1.0)):
        torch.manual_seed(0)
        model = nn.Sequential(OrderedDict(first=Attention(), second=Attention())).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with npu_probe.capture(model, folder / name, task="tensor") as probe:
            for _ in range(3):
                model(torch.randn(2, 64, 64).to(dtype)).float().square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
                optimizer.step()
                optimizer.zero_grad()
                probe.step()
                model[1].bug[0] = bug
    return folder / "target", folder / "reference"


@torch.no_grad()
def rollout(folder, task="tokens"):
    """Decoding with a cache that keeps 8 tokens in one layer, against one forward pass."""
    ids = torch.randint(100, (2, 14), generator=torch.Generator().manual_seed(0))
    for name, bug, cuts in (("target", "window", [0, *range(6, 15)]), ("reference", None, [0, 14])):
        torch.manual_seed(0)
        model, caches = decoding.Model(bug).bfloat16(), [[], [], []]
        with npu_probe.capture(model, folder / name, task=task, level="L0"):
            for start, end in itertools.pairwise(cuts):
                model(ids[:, start:end].clone(), torch.arange(start, end), caches)
    return folder / "target", folder / "reference"


def _original():
    torch.manual_seed(0)
    return ported.Original(), torch.randint(100, (2, 8))


@torch.no_grad()
def port(folder):
    original, ids = _original()
    for name, model, given in (("target", ported.Serving(original, True), ids.flatten()), ("reference", original, ids)):
        with npu_probe.capture(model, folder / name, task="tensor", level="L0"):
            model(given)
    return folder / "target", folder / "reference"


@torch.no_grad()
def quantised(folder):
    """Three steps, followed. From the second on, one layer's scale gets ever staler."""
    original, ids = _original()
    model = copy.deepcopy(original)
    for layer in model.layers:
        layer.up, layer.down = ported.Int8Linear(layer.up, False), ported.Int8Linear(layer.down, False)
    for name, each, follow in (("target", model, None), ("reference", original, folder / "target")):
        with npu_probe.capture(each, folder / name, task="tensor", level="L0", follow=follow) as probe:
            for _ in range(3):
                each(ids)
                probe.step()
                model.layers[1].down.scale = model.layers[1].down.scale / 2
    return folder / "target", folder / "reference", "--rtol", 0.08


def _masked(x):
    return x.masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)


def _alone(folder, *functions):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), *map(Apply, (_masked, *functions)), nn.Linear(8, 8), nn.Tanh())
    with npu_probe.capture(model, folder / "dump", task="tensor"), torch.no_grad():
        model(torch.randn(8, 8))
    return (folder / "dump",)


def clean(folder):
    return _alone(folder)


def overflow(folder):
    """An overflow in one row, which becomes NaN some calls later."""
    return _alone(folder, lambda x: (x * (1 + 1e4 * (torch.arange(8) == 2))[:, None]).exp(), torch.neg, lambda x: x - x)


@torch.no_grad()
def ranks(folder, last=torch.tanh):
    """Two ranks that share a batch, for two steps, against one process. The second rank ends with `last`."""
    for name, rank, size in (("target", 0, 2), ("target", 1, 2), ("reference", 0, 1)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Apply(last if rank else torch.tanh))
        launch = {"RANK": str(rank), "WORLD_SIZE": str(size), "TORCHELASTIC_RUN_ID": name}
        with mock.patch.dict(os.environ, launch), npu_probe.capture(model, folder / name, task="tensor") as probe:
            for _ in range(2):
                model(torch.randn(8, 8).chunk(size)[rank].clone())
                probe.step()
    return folder / "target", folder / "reference"


def spike(folder):
    """A monitored run of 60 steps with 24 parameters."""
    torch.manual_seed(0)
    model = nn.Sequential(*mlp(), *(each for _ in range(9) for each in (nn.Tanh(), nn.Linear(3, 3))))

    def tamper(step):
        model[2].weight.grad *= 1e3 if step == SPIKE else 1

    def loop(model, optimizer):
        train(model, optimizer, steps=60, tamper=tamper)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return (monitored(folder / "dump", model, optimizer, loop, quantities="grad,param,update").path,)
