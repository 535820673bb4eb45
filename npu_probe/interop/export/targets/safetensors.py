"""Files of bounded size for each step of each rank, with a key for each value."""

import functools
from collections.abc import Iterable, Iterator

import torch
from safetensors.torch import save

from npu_probe.interop.export.output import Output, Steps, Tensor, step_folder
from npu_probe.storage.tensors import to_torch

_FILE_BYTES = 256 * 2**20


def write(steps: Steps, output: Output) -> None:
    for records in steps:
        for number, batch in enumerate(_batches(output.tensors(records))):
            name, entries = f"{step_folder(records[0])}/{number:05d}.safetensors", {}
            for tensor in batch:
                dtype, shape = tensor.value.dtype, tensor.value.shape
                dtype, shape = (dtype, shape) if _is_supported(dtype) else ("uint8", (tensor.data.size,))
                entries[tensor.name] = to_torch(tensor.data, dtype, shape)
                output.list_uses(tensor.uses, name, dtype, key=tensor.name)
            with output.create(name) as file:
                file.write(save(entries))


def _batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.data.nbytes > _FILE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.data.nbytes
    if batch:
        yield batch


@functools.cache
def _is_supported(dtype: str) -> bool:
    """Each release of safetensors knows more of them, and refuses the rest in its own way."""
    try:
        save({"sample": torch.zeros(16, dtype=torch.uint8).view(getattr(torch, dtype))})
    except Exception:
        return False
    return True
