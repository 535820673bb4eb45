"""Tensor to Summary, by the cheapest way that its device and dtype allow."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from npu_probe.summary import arena, batches, chips, constants, failures, layout, native, operators, paths
from npu_probe.summary.batches import Batch, PendingSummary
from npu_probe.summary.layout import Box
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import Bytes

__all__ = ["COPY_BYTES", "PendingSummary", "Placement", "prepare_for_capture", "prepare_for_replay", "summarize"]

# Up to this size, a tensor is copied for the host, because its bytes are hardly more than its partial results.
COPY_BYTES = 32 << 10


class Placement(NamedTuple):
    """Says that a tensor is the box at `offsets` in a larger one. A flat range is a box in a 1-D shape."""

    global_shape: Sequence[int]
    offsets: Sequence[int]


def summarize(tensor: torch.Tensor, placement: Placement | None = None) -> Summary | PendingSummary:
    """Summarises a strided tensor: at once on the CPU; elsewhere it only enqueues, and never waits.

    Conjugation and negation must be resolved, and dispatch modes, autograd and autocast off. With a placement,
    the sketch uses the indices of the larger tensor, so that the sketches of its shards add up. Raises BufferError if
    the tensor's storage has been freed.
    """
    layout.require_memory(tensor)
    tensor, box = chips.copyable(tensor), None
    if placement is not None:
        tensor, box = _locate(tensor, placement)
    if tensor.is_cpu:
        return _summarize_on_host(tensor, box)
    if not tensor.numel():
        return _summarize_on_host(torch.empty(0, dtype=tensor.dtype, device="cpu"), None)
    return _enqueue(_real(tensor), box)


def prepare_for_replay(device: torch.device) -> None:
    """Does, once, what waits for the device: behind a graph that waits for this thread, it would never end."""
    paths.why_no_triton(device)


def prepare_for_capture(device: torch.device) -> None:
    """Does what would be illegal inside a graph capture, and waits, because replays run on other streams."""
    constants.constants_for(device)
    prepare_for_replay(device)
    getattr(torch, device.type).synchronize(device)


def _enqueue(tensor: torch.Tensor, box: Box | None) -> Summary | PendingSummary:
    failures.raise_held()
    device = tensor.device
    on_host = functools.partial(_summarize_copy, tensor.dtype, tensor.shape, box)
    if tensor.nbytes <= COPY_BYTES or not (constants.is_ready(device) and chips.can_reduce(device, tensor.dtype)):
        bits = layout.as_integers(tensor)
        with batches.lock:
            tray, room = batches.reserve(device, tensor.nbytes)
            tray.data[room].view(bits.dtype).view(bits.shape).copy_(bits)
        return PendingSummary(tray, tensor.nbytes, lambda data: on_host(data[room]))
    if launch := paths.triton_launch(tensor, box):
        with batches.lock:
            tray, room = batches.reserve(device, launch.nbytes)
            launch.run(tensor, tray.data[room], constants.constants_for(device))
        return PendingSummary(tray, launch.nbytes, lambda data: launch.finish(data[room]))
    if arena.takes(tensor, box) and (pending := arena.add(tensor, box, on_host)):
        return pending
    reduction = operators.reduce(tensor, box)
    if not reduction.tensors:
        return Summary(reason=f"the device has neither arithmetic for {tensor.dtype} nor the operators to hash it")
    batch = Batch(reduction.joined()).close(on_its_stream=True)
    return PendingSummary(batch, batch.data.nbytes, reduction.finish)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _locate(tensor: torch.Tensor, placement: Placement) -> tuple[torch.Tensor, Box]:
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
    return _real(tensor), Box(strides, start)


def _summarize_on_host(tensor: torch.Tensor, box: Box | None) -> Summary:
    if layout.has_host_memory(tensor):
        summary = native.summarize_memory(tensor, *(() if box is None else (tuple(box.strides), box.start)))
        if summary is not None:
            return summary
    reduction = operators.reduce(_real(tensor), box)
    return reduction.finish(reduction.data)


def _summarize_copy(dtype: torch.dtype, shape: torch.Size, box: Box | None, data: Bytes) -> Summary:
    return _summarize_on_host(torch.frombuffer(bytearray(data.data), dtype=dtype).view(shape), box)
