"""Device memory that goes to the host in one copy, with the results or the bytes of many values.

A batch stays open while one stream adds to it. Whoever needs its content first closes it, so the writer's thread
never waits for the user's, and the user's thread needs no event for each value.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from npu_probe.summary import streams
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import Bytes

_SMALLEST_TRAY = 64 << 10  # a graph keeps its trays for good, and may be one of thousands
_LARGEST_TRAY = 4 << 20
_ALIGNMENT = 64

lock = threading.RLock()  # held from finding room in a batch until the launch that fills it is enqueued


class Batch:
    """Flat uint8 `data` that the current stream fills."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data
        self.device = data.device
        self.is_open = True
        self.is_captured = streams.is_capturing(self.device)  # each replay of its graph fills it again
        self._stream = streams.current_stream(self.device)
        self._marker = streams.mark(self.device) if self.is_captured else None
        self._received: Bytes | None = None
        self._receiving = threading.Lock()

    def close(self, on_its_stream: bool) -> "Batch":
        """Nothing more is added. With `on_its_stream`, the caller's launches would follow those that filled it."""
        with lock:
            if self.is_open:
                self.is_open = False
                self._complete(on_its_stream)
            if self._marker is None:
                self._marker = streams.mark(self.device, self._stream)
        return self

    def _complete(self, on_its_stream: bool) -> None:
        """Leaves in `data` what the host needs."""

    def wait(self) -> None:
        """Blocks until the device has filled it."""
        marker = self.close(on_its_stream=False)._marker
        if marker is not None and self._received is None:
            marker.wait()

    def receive(self) -> Bytes:
        """The bytes, after `wait`. It launches nothing: a queue that has failed would drop that without a word."""
        with self._receiving:
            if self._received is not None:
                return self._received
            with streams.aside(self.device):
                received: Bytes = self.data.cpu().numpy()
            if not self.is_captured:
                self._received, self.data = received, torch.from_numpy(received)
            return received


class PendingSummary(NamedTuple):
    """A summary that a device is still working on. `transfer.fetch` completes it."""

    batch: Batch
    nbytes: int  # its share of the device memory that the batch holds
    finish: Callable[[Bytes], Summary]  # takes the bytes of the whole batch


class _Key(NamedTuple):
    device: torch.device
    stream: int | None
    is_captured: bool
    dtype: torch.dtype | None  # of an arena; None for a tray


# Only pending summaries keep a batch alive, so nothing is left on the device after a capture.
open_batches: weakref.WeakValueDictionary[_Key, Batch] = weakref.WeakValueDictionary()


def key_for(device: torch.device, dtype: torch.dtype | None) -> _Key:
    return _Key(device, streams.current_id(device), streams.is_capturing(device), dtype)


def allocate(make: Callable[..., torch.Tensor], size: int, device: torch.device) -> torch.Tensor:
    """Bytes that can be written both inside and outside inference mode."""
    with torch.inference_mode(False):
        return make(size, dtype=torch.uint8, device=device)


class Tray(Batch):
    """Holds whatever is small, side by side: copies of small tensors, and the results of the Triton kernel."""

    used = 0

    def _complete(self, on_its_stream: bool) -> None:
        self.data = self.data[: self.used]


def reserve(device: torch.device, size: int) -> tuple[Tray, slice]:
    """Room in the current stream's tray. Call it under `lock`."""
    key = key_for(device, None)
    tray, capacity = open_batches.get(key), _SMALLEST_TRAY
    if isinstance(tray, Tray) and tray.is_open and tray.used + size > len(tray.data):
        capacity = min(4 * len(tray.data), _LARGEST_TRAY)
        tray.close(on_its_stream=True)
    if not (isinstance(tray, Tray) and tray.is_open):
        tray = open_batches[key] = Tray(allocate(torch.empty, max(capacity, size + -size % _ALIGNMENT), device))
    start = tray.used
    tray.used += size + -size % _ALIGNMENT
    return tray, slice(start, start + size)


def close_captured(is_capturing_still: bool) -> None:
    """Ends the batches of a graph, so that the next does not add to them. Its streams have been joined by then."""
    with lock:
        for batch in list(open_batches.values()):
            if batch.is_captured:
                batch.close(on_its_stream=is_capturing_still)


def close_on(stream_id: int) -> None:
    """Ends the batches that a stream is filling now, so that no other thread will put an event into it."""
    with lock:
        for key, batch in list(open_batches.items()):
            if key.stream == stream_id and not batch.is_captured:
                batch.close(on_its_stream=False)
