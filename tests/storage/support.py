"""Small dumps for the storage and command tests."""

import json

import torch
from torch import nn

import npu_probe


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def write_dump(folder, steps=2, model=None, **options):
    model = model or small_model()
    with npu_probe.capture(model, folder, **options) as probe:
        for step in range(steps):
            model(torch.arange(32.0).reshape(4, 8) + step).sum().backward()
            probe.step()
    return folder


def edit_header(dump, **fields):
    path = dump / "rank0" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | fields), encoding="utf-8")


def cut(path, fraction=0.5):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def read_saved(run):
    """Reads every saved tensor, which checks its hash, and returns how many there are."""
    values = (value for record in run.records() for value in record.inputs + record.outputs)
    return sum(value.tensor() is not None for value in values)
