"""A .pt file for each value: one plain tensor, which `weights_only` loads."""

import torch

from npu_probe.interop.export.output import Output, Steps, step_folder
from npu_probe.storage.records import Value
from npu_probe.storage.tensors import Bytes, to_torch


def write(steps: Steps, output: Output) -> None:
    for records in steps:
        for tensor in output.tensors(records):
            name = f"{step_folder(records[0])}/{tensor.name}.pt"
            save(output, name, tensor.data, tensor.value)
            output.list_uses(tensor.uses, name, tensor.value.dtype)


def save(output: Output, name: str, data: Bytes, value: Value) -> None:
    with output.create(name) as file:
        torch.save(to_torch(data, value.dtype, value.shape), file)
