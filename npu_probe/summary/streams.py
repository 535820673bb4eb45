"""Streams and events of any accelerator whose module follows `torch.cuda`, as `torch.npu` does."""

import contextlib
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch


@functools.cache
def _runtime(kind: str) -> Any:
    """The device's module, or None if it has no streams: its copies to the host then wait by themselves."""
    module = getattr(torch, kind, None)
    return module if kind != "cpu" and hasattr(module, "current_stream") else None


def current_stream(device: torch.device) -> Hashable:
    runtime = _runtime(device.type)
    return runtime.current_stream(device) if runtime else None


def is_capturing(device: torch.device) -> bool:
    """Whether work enqueued now goes into a device graph instead of running."""
    query = getattr(_runtime(device.type), "is_current_stream_capturing", None)
    return bool(query and query())


class Marker(NamedTuple):
    """A point in a stream."""

    device: torch.device
    stream: Hashable
    event: Any  # None inside a graph capture, where an event would belong to the graph

    def wait(self) -> None:
        """Blocks until the work before this point is done; for a captured graph, until the device is idle."""
        if self.event is not None:
            self.event.synchronize()
        elif self.stream is not None:
            _runtime(self.device.type).synchronize(self.device)


def mark(device: torch.device) -> Marker:
    """The current end of the current stream."""
    stream, event = current_stream(device), None
    if stream is not None and not is_capturing(device):
        event = _runtime(device.type).Event()
        event.record(stream)
    return Marker(device, stream, event)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return _runtime(device.type).Stream(device)


def aside(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Switches to a stream of our own, so that copies neither wait for the user's work nor hold it up."""
    runtime = _runtime(device.type)
    return runtime.stream(_side_stream(device)) if runtime else contextlib.nullcontext()


@functools.cache
def can_pin() -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False
