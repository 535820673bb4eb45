"""Streams and events of any accelerator whose module follows `torch.cuda`, as `torch.npu` does."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from npu_probe.summary import failures

_PATIENCE = 0.5  # seconds after which we ask whether an event is still in its stream
_LONGEST_NAP = 0.005

_thread = threading.local()
_stuck: set[torch.device] = set()  # the last wait for them has failed, so the next is short


@functools.cache
def _runtime(kind: str) -> Any:
    """The device's module, or None if it has no streams: its copies to the host then wait by themselves."""
    module = getattr(torch, kind, None)
    return module if kind != "cpu" and hasattr(module, "current_stream") else None


def current_stream(device: torch.device) -> Any:
    runtime = _runtime(device.type)
    return runtime.current_stream(device) if runtime else None


def current_id(device: torch.device) -> int | None:
    """A key for the current stream. To hash an NPU's stream itself waits until its launch queue is empty."""
    stream = current_stream(device)
    return None if stream is None else int(stream.stream_id)


def is_capturing(device: torch.device) -> bool:
    """Whether work enqueued now goes into a device graph instead of running."""
    query = getattr(_runtime(device.type), "is_current_stream_capturing", None)
    return bool(query and query())


def is_capturing_anywhere() -> bool:
    """`is_capturing` for any kind of device, without starting a runtime that the run has not started."""
    for kind in ("cuda", "npu"):
        runtime: Any = getattr(torch, kind, None)
        with contextlib.suppress(AttributeError, RuntimeError):
            if runtime.is_initialized() and runtime.is_current_stream_capturing():
                return True
    return False


def own_this_thread(gives_up: Callable[[], bool]) -> None:
    """Lets us choose this thread's device: a new thread is on card 0, and would open it on leaving another's stream.

    Its waits for a device fail once `gives_up` says so.
    """
    _thread.gives_up = gives_up


def _turn_to(device: torch.device) -> None:
    if hasattr(_thread, "gives_up") and getattr(_thread, "device", None) != device:
        _runtime(device.type).set_device(device)
        _thread.device = device


class Marker(NamedTuple):
    """A point in a stream."""

    device: torch.device
    stream: Any
    event: Any  # None inside a graph capture, where an event would belong to the graph

    def is_reached(self, within: float = 0.0) -> bool:
        """It polls for so many seconds at most."""
        began = time.monotonic()
        while self.event is not None and not self.event.query():
            waited = time.monotonic() - began
            if waited >= within:
                return False
            time.sleep(min(waited / 4, _LONGEST_NAP))
        return True

    def wait(self) -> None:
        """Blocks until the work before this point is done; for a captured graph, until the device is idle.

        It polls, because a failed NPU drops the event with all other work, and `synchronize` would never return.
        """
        if self.stream is None:
            return
        _turn_to(self.device)
        if self.event is None:
            _runtime(self.device.type).synchronize(self.device)
        while not self.is_reached(0.0 if self.device in _stuck else _PATIENCE):
            if self.stream.query() and not self.is_reached():
                problem = "has dropped its work after an error"
            elif hasattr(_thread, "gives_up") and _thread.gives_up():
                problem = "has not finished a graph, which may be waiting for an event"
            else:
                _stuck.discard(self.device)
                continue
            _stuck.add(self.device)
            raise RuntimeError(f"{self.device} {problem}")
        _stuck.discard(self.device)


def mark(device: torch.device, stream: Any = None) -> Marker:
    """The current end of a stream that is not being captured, or else of the current one."""
    if stream is None:
        stream = current_stream(device)
        if stream is None or is_capturing(device):
            return Marker(device, stream, None)
    _turn_to(device)
    event = _runtime(device.type).Event()
    event.record(stream)
    return Marker(device, stream, event)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return _runtime(device.type).Stream(device)


def aside(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Switches to a stream of our own, so that copies neither wait for the user's work nor hold it up."""
    runtime = _runtime(device.type)
    if not runtime:
        return contextlib.nullcontext()
    _turn_to(device)
    switch: contextlib.AbstractContextManager[object] = runtime.stream(_side_stream(device))
    return switch


@functools.cache
def can_pin() -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError as error:
        failures.pass_on(error)
        return False
