"""The cards, streams and events of the stand-in device, after torch_npu's NPUQueue.cpp, NPUEvent.cpp and streams.py.

Operators are computed at once, but count as done only once someone has waited for them, or has found a later event
reached. A card whose launch has failed raises once, at the next use of its queue, and then drops all work.
A wait that would never end on an NPU raises `Hang`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

_LATENCY = 0.001  # seconds from recording an event until it can be reached
_FOR_EVER = 20.0


class Hang(BaseException):
    """No `except Exception` hides it."""


class Card:
    def __init__(self) -> None:
        self.has_failed = False
        self.unreported: str | None = None

    def report(self) -> None:
        operator, self.unreported = self.unreported, None
        if operator is not None:
            raise RuntimeError(f"The Inner error is reported as above. The current working operator name is {operator}")


@dataclasses.dataclass
class Log:
    launches: list[str] = dataclasses.field(default_factory=list)  # every kernel
    blocking: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # what waited, and the thread's ident
    missing: set[str] = dataclasses.field(default_factory=set)  # operators that fail in the queue, such as "aten.sin"
    capturing: bool = False  # set it to pretend that a graph is being captured
    intercept: Any = None  # takes (func, args, kwargs) on the host's side, in place of the operator
    captured_waits: list[ExternalEvent] = dataclasses.field(default_factory=list)  # of the graph being captured
    updating: list[Stream] = dataclasses.field(default_factory=list)  # streams inside a task group, or its update
    chip: str = "Ascend910B4"
    cards: dict[int, Card] = dataclasses.field(default_factory=dict)  # those that the process has opened

    def blocking_on(self, thread: threading.Thread) -> list[str]:
        return [what for what, ident in self.blocking if ident == thread.ident]

    def clear(self) -> None:
        self.launches.clear()
        self.blocking.clear()

    def recover(self) -> None:
        """Which takes a new process on an NPU."""
        self.cards.clear()
        self.missing.clear()
        self.updating.clear()


log = Log()
_ids = itertools.count()
_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
_thread = threading.local()


def block(what: str) -> None:
    if log.capturing:
        raise RuntimeError(f"{what} is illegal during a graph capture")
    log.blocking.append((what, threading.get_ident()))


def _index(device: Any) -> int:
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return getattr(_thread, "card", 0) if index is None else index


def _open(index: int) -> Card:
    return log.cards.get(index) or log.cards.setdefault(index, Card())


class Stream:
    def __init__(self, device: Any = None) -> None:
        self.device = torch.device("npu", _index(device))
        self.stream_id = next(_ids)
        _streams[self.stream_id] = self
        self.enqueued = self.done = 0
        self._held: list[tuple[int, ExternalEvent, int]] = []  # a position, and the record that it waits for

    @property
    def card(self) -> Card:
        return _open(self.device.index)

    def __hash__(self) -> int:
        self._drain("hashing a stream")
        return self.stream_id

    def enqueue(self, name: str, fails: bool = False) -> bool:
        """Returns whether it will run."""
        card = self.card
        card.report()
        if fails and not card.has_failed:
            card.has_failed, card.unreported = True, name
        self.enqueued += 1
        return not card.has_failed

    def hold_for(self, event: ExternalEvent) -> None:
        event.waits += 1
        self._held.append((self.enqueued, event, event.waits))
        self.enqueued += 1

    def can_reach(self, position: int) -> bool:
        return all(event.records >= needed or position <= start for start, event, needed in list(self._held))

    def reach(self, position: int) -> None:
        deadline = time.monotonic() + _FOR_EVER
        while not self.can_reach(position):
            if time.monotonic() > deadline:
                raise Hang("the stream waits for an ExternalEvent that nobody records")
            time.sleep(_LATENCY)
        self.done = max(self.done, position)

    def _drain(self, what: str) -> None:
        block(what)
        self.card.report()

    def finish(self, what: str) -> None:
        self._drain(what)
        self.reach(self.enqueued)

    def synchronize(self) -> None:
        self.finish("Stream.synchronize")

    def query(self) -> bool:
        self._drain("Stream.query")
        position = self.enqueued
        if self.can_reach(position):
            self.reach(position)
        return position <= self.done

    def wait_stream(self, stream: Stream) -> None:
        pass


class Event:
    _stream: Stream | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or torch.npu.current_stream()
        if stream in log.updating:
            raise RuntimeError("a task group's update takes nothing but its operator")
        self._is_dropped = not stream.enqueue("an event")
        self._stream, self._position, self._due = stream, stream.enqueued, time.monotonic() + _LATENCY

    def query(self) -> bool:
        if log.capturing:
            raise RuntimeError("Event.query is illegal during a graph capture")
        if self._stream is None:
            return True
        if time.monotonic() >= self._due and self._stream.can_reach(self._position):
            self._stream.reach(self._position)
        return not self._is_dropped and self._position <= self._stream.done

    def synchronize(self) -> None:
        block("Event.synchronize")
        if self._stream is not None:
            if self._is_dropped:
                raise Hang("the queue has dropped the event")
            self._stream.reach(self._position)


class ExternalEvent(Event):
    """A graph waits for it, and the host records it once for each replay, perhaps after the launch."""

    def __init__(self) -> None:
        self.waits = self.records = 0

    def record(self, stream: Stream | None = None) -> None:
        self.records += 1

    def wait(self, stream: Stream | None = None) -> None:
        if log.capturing:
            log.captured_waits.append(self)
        else:
            (stream or torch.npu.current_stream()).hold_for(self)

    def reset(self, stream: Stream | None = None) -> None:
        pass


class Runtime:
    """The part of `torch.npu` that chooses cards and streams. Each new thread is on card 0."""

    Stream, Event, ExternalEvent = Stream, Event, ExternalEvent

    @functools.cached_property
    def _defaults(self) -> list[Stream]:
        return [Stream(index) for index in range(self.device_count())]

    def device_count(self) -> int:
        return 2

    def get_device_name(self, device: Any = None) -> str:
        return log.chip

    def current_device(self) -> int:
        return _index(None)

    def set_device(self, device: Any) -> None:
        _thread.card = _index(device)
        _open(_thread.card)

    @contextlib.contextmanager
    def device(self, device: Any) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def current_stream(self, device: Any = None) -> Stream:
        index = _index(device)
        return vars(_thread).get(f"stream{index}") or self._defaults[index]

    def set_stream(self, stream: Stream) -> None:
        self.set_device(stream.device)
        setattr(_thread, f"stream{stream.device.index}", stream)

    @contextlib.contextmanager
    def stream(self, stream: Stream) -> Iterator[None]:
        here, there = self.current_stream(), self.current_stream(stream.device)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(there)
            self.set_stream(here)

    def is_current_stream_capturing(self) -> bool:
        return log.capturing

    def synchronize(self, device: Any = None) -> None:
        self.current_stream(device).finish("synchronize")
        for stream in list(_streams.values()):
            if stream.device.index == _index(device):
                stream.reach(stream.enqueued)
