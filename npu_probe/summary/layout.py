"""A tensor's bytes, and pieces of it of bounded size, whatever its strides."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Box(NamedTuple):
    """Where a tensor lies in a larger, row-major one."""

    strides: Sequence[int]
    start: int


def has_host_memory(tensor: torch.Tensor) -> bool:
    """Whether `data_ptr` points at the elements. A subclass may wrap them instead."""
    return (type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter) and tensor.is_cpu


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage has shrunk below its elements. Torch's operators do not check, and crash the process."""
    end = (tensor.storage_offset() + extent(tensor.shape, tensor.stride())) * tensor.itemsize
    return bool(tensor.numel() and end > tensor.untyped_storage().nbytes())


def require_memory(tensor: torch.Tensor) -> None:
    """The C kernel's bounds check, for tensors that torch's operators will read."""
    if is_freed(tensor):
        raise BufferError("the tensor reaches past the end of its storage")


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same bits that every device can copy, and that no copy rounds or normalises."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGER_OF_WIDTH[tensor.dtype.itemsize])


def as_bytes(dense: torch.Tensor) -> torch.Tensor:
    """The flat uint8 view of a contiguous tensor."""
    count = dense.numel()
    # `view(-1)` keeps the stride of a lone element, which a view as another dtype refuses.
    return (dense.view(-1) if count > 1 else dense.as_strided((count,), (1,))).view(torch.uint8)


def copy_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """An owned, flat uint8 copy in row-major order, on the same device."""
    return as_bytes(as_integers(tensor).clone(memory_format=torch.contiguous_format))


def flat_range(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """`tensor.flatten()[start:stop]`, contiguous, without copying much more than that."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        return tensor.view(-1)[start:stop].contiguous()
    row = tensor.numel() // len(tensor)
    first, last = start // row, (stop - 1) // row
    if first == last:
        return flat_range(tensor[first], start - first * row, stop - first * row)
    if row <= stop - start:
        return tensor[first : last + 1].contiguous().view(-1)[start - first * row : stop - first * row]
    return torch.cat(
        [flat_range(tensor[first], start - first * row, row), flat_range(tensor[last], 0, stop - last * row)]
    )


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from a box's first element to its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def boxes(tensor: torch.Tensor, strides: Sequence[int], start: int, limit: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Splits a box that lies at `start` in a tensor with `strides` into boxes whose extent is at most `limit`."""
    if extent(tensor.shape, strides) <= limit:
        yield tensor, start
        return
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    step = max(1, limit // strides[dim])
    for index, piece in enumerate(tensor.split(step, dim)):
        yield from boxes(piece, strides, start + index * step * strides[dim], limit)
