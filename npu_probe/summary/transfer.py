"""Brings summaries and tensors to the host. The user's thread only enqueues; the writer's thread waits."""

from collections.abc import Hashable, Sequence

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from npu_probe.summary import layout, native, streams
from npu_probe.summary.measure import PendingSummary
from npu_probe.summary.model import Summary


def fetch(pending: Sequence[PendingSummary]) -> list[Summary]:
    """Waits for the summaries and completes them, in order, with one copy for each device.

    A summary enqueued during a graph capture can be fetched after each replay, and not before the first.
    """
    batches: dict[torch.device, list[int]] = {}
    points: dict[Hashable, streams.Marker] = {}
    for index, item in enumerate(pending):
        batches.setdefault(item.marker.device, []).append(index)
        points[item.marker.device, id(item.marker.event)] = item.marker
    for marker in points.values():
        marker.wait()
    summaries: dict[int, Summary] = {}
    for device, indices in batches.items():
        with streams.aside(device):
            joined = torch.cat([layout.as_bytes(tensor) for index in indices for tensor in pending[index].tensors])
            data, start = joined.cpu().numpy(), 0
            for index in indices:
                stop = start + pending[index].nbytes
                summaries[index] = pending[index].finish(bytearray(data[start:stop].data))
                start = stop
    return [summaries[index] for index in range(len(pending))]


def copy_out(kept: Sequence[PendingSummary]) -> list[PendingSummary]:
    """Copies what a graph's replay leaves in its buffers, before the next can overwrite it. It only enqueues."""
    copies: dict[int, PendingSummary] = {}
    for device in {item.marker.device for item in kept}:
        items = {index: item for index, item in enumerate(kept) if item.marker.device == device}
        joined = torch.cat([layout.as_bytes(tensor) for item in items.values() for tensor in item.tensors])
        marker = streams.mark(device)
        for (index, item), part in zip(items.items(), joined.split([i.nbytes for i in items.values()]), strict=True):
            copies[index] = PendingSummary([part], marker, item.finish)
    return [copies[index] for index in range(len(kept))]


class Snapshot(msgspec.Struct, gc=False, eq=False):
    """An owned copy of a tensor's bytes in row-major order, which may still be on its way to the host."""

    _data: bytearray | torch.Tensor
    _marker: streams.Marker | None = None

    @property
    def nbytes(self) -> int:
        return len(self._data) if isinstance(self._data, bytearray) else self._data.nbytes

    def copy_out(self) -> "Snapshot":
        """Of one taken during a graph capture: what the latest replay has put there."""
        return self if isinstance(self._data, bytearray) else snapshot(self._data)

    def wait(self) -> NDArray[np.uint8]:
        """Blocks until the bytes have arrived, and returns them as a flat array."""
        if isinstance(self._data, bytearray):
            return np.frombuffer(self._data, np.uint8)
        if self._marker is not None:
            self._marker.wait()
        with streams.aside(self._data.device):
            return self._data.cpu().numpy()


def snapshot(tensor: torch.Tensor) -> Snapshot:
    """Copies a strided tensor of any dtype without waiting for its device. Later writes to it do not show."""
    if layout.has_host_memory(tensor):
        data = native.copy_memory(tensor)
        if data is not None:
            return Snapshot(data)
    if not tensor.numel():
        return Snapshot(bytearray())
    layout.require_memory(tensor)
    device = tensor.device
    if tensor.is_cpu or streams.current_stream(device) is None or streams.is_capturing(device) or not streams.can_pin():
        return Snapshot(layout.copy_bytes(tensor), streams.mark(device))
    source = layout.as_integers(tensor)
    pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    pinned.copy_(source, non_blocking=True)
    return Snapshot(layout.as_bytes(pinned), streams.mark(device))
