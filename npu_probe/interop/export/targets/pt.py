"""A .pt file for each value: one plain tensor, which `weights_only` loads."""

import torch

from npu_probe.interop.export.output import Output, Steps, step_folder
from npu_probe.storage.tensors import to_torch


def write(steps: Steps, output: Output) -> None:
    for records in steps:
        for tensor in output.tensors(records):
            name, value = f"{step_folder(records[0])}/{tensor.name}.pt", tensor.value
            with output.create(name) as file:
                torch.save(to_torch(tensor.data, value.dtype, value.shape), file)
            output.list_uses(tensor.uses, name, value.dtype)
