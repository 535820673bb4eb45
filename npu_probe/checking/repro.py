"""Writes a failing call as a script and its data. The script is the same for all: a dump's strings stay data."""

import json
from importlib.resources import files
from pathlib import Path

import safetensors.torch
import torch

from npu_probe.checking import operators
from npu_probe.checking.dumps import expected_results, read_call
from npu_probe.checking.outcome import Outcome
from npu_probe.checking.references import reference_of
from npu_probe.errors import DumpError
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record

_KEPT_OFFSET = 4096  # enough to keep an alignment


def write_repro(
    stem: Path, record: Record, step: list[Record], outcome: Outcome, header: Header, max_memory: int
) -> Path:
    """Write `stem.py`, `stem.json` and `stem.safetensors`, and return the first."""
    is_foreign = not record.op.startswith(("aten.", "npu.")) and operators.find(record.op) is None
    if not (is_foreign or operators.is_allowed(record.op) or reference_of(record.op)):
        raise DumpError(
            f"{record.op} is not among the operators that may be replayed. Name its reference with --references."
        )
    call = read_call(record, max_memory)
    groups = {"input": call.inputs, "recorded": call.outputs, "expected": expected_results(record, step, call)}
    tensors = {f"{group}:{path}": each for group, members in groups.items() for path, each in members.items()}
    description = {
        "op": record.op,
        "device": call.device,
        "finding": outcome.detail,
        "result": outcome.path,
        "allowed": outcome.allowed,
        "worst": outcome.worst,
        "dtype": outcome.dtype,
        "versions": header.versions,
        "arguments": record.line.arguments | record.line.uncut,
        "inputs": {
            each.path: {"stride": each.stride, "offset": each.content.line.offset % _KEPT_OFFSET, "on": each.device}
            for each in record.inputs
        },
        "dtypes": {key: [str(each.dtype), list(each.shape)] for key, each in tensors.items()},
    }
    as_bytes = {key: each.contiguous().flatten().clone().view(torch.uint8) for key, each in tensors.items()}
    contents = {
        ".safetensors": safetensors.torch.save(as_bytes),
        ".json": json.dumps(description, indent=2).encode(),
        ".py": files("npu_probe.checking").joinpath("repro_script.py").read_bytes(),
    }
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, content in contents.items():
        with stem.with_suffix(suffix).open("xb") as file:
            file.write(content)
    return stem.with_suffix(".py")
