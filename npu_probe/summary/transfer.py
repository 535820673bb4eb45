"""Brings summaries and tensors to the host. The user's thread only enqueues; the writer's thread waits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from npu_probe.summary import chips, layout, native, streams
from npu_probe.summary.batches import Batch, PendingSummary
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import Bytes


def fetch(pending: Sequence[PendingSummary]) -> list[Summary]:
    """Waits for the summaries and completes them, in order, with one copy for each batch.

    A summary enqueued during a graph capture can be fetched after each replay, and not before the first.
    """
    received = {}
    for batch in dict.fromkeys(item.batch for item in pending):
        batch.wait()
        received[batch] = batch.receive()
    return [item.finish(received[item.batch]) for item in pending]


def copy_out(kept: Sequence[PendingSummary]) -> list[PendingSummary]:
    """Copies what a graph's replay leaves in its buffers, before the next can overwrite it. It only enqueues."""
    moved: dict[Batch, tuple[Batch, slice]] = {}
    for device in {item.batch.device for item in kept}:
        sources = list(dict.fromkeys(item.batch for item in kept if item.batch.device == device))
        copy, start = Batch(torch.cat([source.data for source in sources])).close(on_its_stream=True), 0
        for source in sources:
            moved[source] = copy, slice(start, start + len(source.data))
            start += len(source.data)
    return [
        PendingSummary(moved[batch][0], nbytes, functools.partial(_finish_part, finish, moved[batch][1]))
        for batch, nbytes, finish in kept
    ]


def _finish_part(finish: Callable[[Bytes], Summary], part: slice, data: Bytes) -> Summary:
    return finish(data[part])


class Snapshot(msgspec.Struct, gc=False, eq=False):
    """An owned copy of a tensor's bytes in row-major order, which may still be on its way to the host."""

    _data: bytearray | torch.Tensor
    _marker: streams.Marker | None = None
    _finish: Callable[[Bytes], NDArray[Any]] | None = None  # if the device has left the host to work the bytes out

    @property
    def nbytes(self) -> int:
        return len(self._data) if isinstance(self._data, bytearray) else self._data.nbytes

    def copy_out(self) -> "Snapshot":
        """Of one taken during a graph capture: what the latest replay has put there."""
        if isinstance(self._data, bytearray):
            return self
        return msgspec.structs.replace(snapshot(self._data), _finish=self._finish)

    def wait(self) -> Bytes:
        """Blocks until the bytes have arrived, and returns them as a flat array."""
        if isinstance(self._data, bytearray):
            return np.frombuffer(self._data, np.uint8)
        if self._marker is not None:
            self._marker.wait()
        with streams.aside(self._data.device):
            data = self._data.cpu().numpy()
        return data if self._finish is None else self._finish(data).reshape(-1).view(np.uint8)


def snapshot(tensor: torch.Tensor) -> Snapshot:
    """Copies a strided tensor of any dtype without waiting for its device. Later writes to it do not show."""
    if layout.has_host_memory(tensor):
        data = native.copy_memory(tensor)
        if data is not None:
            return Snapshot(data)
    if not tensor.numel():
        return Snapshot(bytearray())
    layout.require_memory(tensor)
    tensor, device = chips.copyable(tensor), tensor.device
    if tensor.is_cpu or streams.current_stream(device) is None or streams.is_capturing(device) or not streams.can_pin():
        return Snapshot(layout.copy_bytes(tensor), streams.mark(device))
    source = layout.as_integers(tensor)
    pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    pinned.copy_(source, non_blocking=True)
    return Snapshot(layout.as_bytes(pinned), streams.mark(device))
