"""Tensor to Summary, by the cheapest way that its device and dtype allow."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from npu_probe.summary import constants, layout, native, operators, streams
from npu_probe.summary.model import Summary

# Up to this size, one launch that copies the tensor for the host is cheaper than the dozens that reduce it.
COPY_BYTES = 32 << 10


class Placement(NamedTuple):
    """Says that a tensor is the box at `offsets` in a larger one. A flat range is a box in a 1-D shape."""

    global_shape: Sequence[int]
    offsets: Sequence[int]


class PendingSummary(NamedTuple):
    """A summary that a device is still working on. `transfer.fetch` completes it."""

    tensors: list[torch.Tensor]  # small, contiguous, on the device
    marker: streams.Marker  # the stream, and the point in it at which the tensors are ready
    finish: Callable[[bytearray], Summary]  # takes the tensors' bytes, joined

    @property
    def nbytes(self) -> int:
        """The device memory that this holds."""
        return sum(tensor.nbytes for tensor in self.tensors)


def summarize(tensor: torch.Tensor, placement: Placement | None = None) -> Summary | PendingSummary:
    """Summarises a strided tensor: at once on the CPU; elsewhere it only enqueues, and never waits.

    Conjugation and negation must be resolved, and dispatch modes, autograd and autocast off. With a placement,
    the sketch uses the indices of the larger tensor, so that the sketches of its shards add up. Raises BufferError if
    the tensor's storage has been freed.
    """
    layout.require_memory(tensor)
    box = None
    if placement is not None:
        tensor, box = _locate(tensor, placement)
    if tensor.is_cpu:
        return _summarize_on_host(tensor, box)
    if not tensor.numel():
        return _summarize_on_host(torch.empty(0, dtype=tensor.dtype, device="cpu"), None)
    if tensor.nbytes <= COPY_BYTES or not constants.is_ready(tensor.device):
        finish = functools.partial(_summarize_copy, tensor.dtype, tensor.shape, box)
        return PendingSummary([layout.copy_bytes(tensor)], streams.mark(tensor.device), finish)
    reduction = operators.reduce(_real(tensor), box)
    if not reduction.tensors:
        return Summary(reason=f"the device has neither arithmetic for {tensor.dtype} nor the operators to hash it")
    return PendingSummary(reduction.tensors, streams.mark(tensor.device), reduction.finish)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _locate(tensor: torch.Tensor, placement: Placement) -> tuple[torch.Tensor, layout.Box]:
    """The real view of the tensor, and where it lies in the real view of the larger one."""
    shape, offsets = tuple(placement.global_shape), tuple(placement.offsets)
    if len(shape) == 1 and tensor.dim() != 1:
        tensor = tensor.reshape(-1)
    if not len(shape) == len(offsets) == tensor.dim() or any(
        not 0 <= offset <= whole - size for whole, offset, size in zip(shape, offsets, tensor.shape, strict=True)
    ):
        raise ValueError(f"a box of shape {tuple(tensor.shape)} at {offsets} does not lie within {shape}")
    if tensor.is_complex():
        shape, offsets = (*shape, 2), (*offsets, 0)
    strides = layout.row_major_strides(shape)
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    return _real(tensor), layout.Box(strides, start)


def _summarize_on_host(tensor: torch.Tensor, box: layout.Box | None) -> Summary:
    if layout.has_host_memory(tensor):
        summary = native.summarize_memory(tensor, *(() if box is None else (tuple(box.strides), box.start)))
        if summary is not None:
            return summary
    reduction = operators.reduce(_real(tensor), box)
    return reduction.finish(reduction.data)


def _summarize_copy(dtype: torch.dtype, shape: torch.Size, box: layout.Box | None, data: bytearray) -> Summary:
    return _summarize_on_host(torch.frombuffer(data, dtype=dtype).view(shape), box)
