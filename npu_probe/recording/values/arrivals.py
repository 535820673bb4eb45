"""Measures what a collective writes, once it has arrived.

The value is first queued as deferred, so that records keep their order whatever the timing. Its measurement follows
as a line of its own, which the reader merges into it.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import distributed, internals, patches
from npu_probe.recording.values.measuring import Meter
from npu_probe.recording.values.memory import Known, byte_range, geometry_of
from npu_probe.recording.values.readable import has_storage
from npu_probe.short_path import with_shared_slots

_GRACE_SECONDS = 1.0  # the longest that the end of a step waits for results on the CPU, all together


class Flight:
    """The results of one collective, on their way."""

    def __init__(self, tensors: list[torch.Tensor], work: Any, functional: bool, may_poll: bool) -> None:
        self.spans = [(weakref.ref(tensor.untyped_storage()), *byte_range(geometry_of(tensor))) for tensor in tensors]
        self.on_host = all(tensor.is_cpu for tensor in tensors)
        self.functional = functional  # it ends with `wait_tensor`
        self.work = work
        self.may_poll = may_poll
        self.future: Any = None
        self.expected: dict[int, tuple[Known, torch.Tensor, Choice]] = {}
        self.lock = threading.RLock()
        self.over = threading.Event()

    def writes(self, tensor: torch.Tensor, anywhere_in_storage: bool = False) -> bool:
        storage, (start, end) = tensor.untyped_storage(), byte_range(geometry_of(tensor))
        return any(
            reference() is storage and (anywhere_in_storage or (first < end and start < last))
            for reference, first, last in self.spans
        )

    def has_arrived(self) -> bool:
        """Never blocks."""
        future, work = self.future, self.work
        if future is not None:
            return bool(future.done())
        return self.may_poll and not self.on_host and work is not None and bool(work.is_completed())


@with_shared_slots
class Arrivals:
    __slots__ = ("_arrived", "_meter", "_undo", "flights", "may_poll")

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.flights: dict[Flight, None] = {}
        self.may_poll = True  # a graph capture forbids asking the device
        self._arrived: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._undo: dict[tuple[type, str], Callable[[], None]] = {}

    def launch(self, tensors: list[torch.Tensor], work: Any, functional: bool) -> Flight:
        """Call `listen` next, once the flight knows which values to expect."""
        for flight in list(self.flights):
            if flight.has_arrived():
                self.land(flight)
        flight = Flight(tensors, work, functional, self.may_poll)
        self.flights[flight] = None
        for tensor in tensors:
            self._arrived.discard(tensor.untyped_storage())
        return flight

    def listen(self, flight: Flight) -> None:
        work = flight.work
        if work is None:
            return
        self._wrap(distributed.work_class(), "wait", self._after_work)
        # A device's future would call us on a stream of its own, where we would race with the user's next write.
        if flight.on_host:
            with contextlib.suppress(RuntimeError):  # gloo has no future for send, recv and reduce-scatter
                flight.future = future = work.get_future()
                future.add_done_callback(lambda _: self.land(flight))

    def carrying(self, tensor: torch.Tensor, unwaited: bool) -> Flight | None:
        """The flight that is still writing to a tensor. `unwaited` is what its AsyncCollectiveTensor believes."""
        for flight in list(self.flights):
            if flight.writes(tensor):
                if not flight.has_arrived():
                    return flight
                self.land(flight)
        if not unwaited or tensor.untyped_storage() in self._arrived or not distributed.any_unwaited():
            return None
        for method in ("trigger_wait", "wait"):  # no operator is being watched, so `wait_tensor` would go unseen
            self._wrap(distributed.async_tensor_class(), method, lambda wrapper: self.waited_for(wrapper.elem))
        return self.launch([tensor], None, functional=True)

    def expect(self, flight: Flight, known: Known, tensor: torch.Tensor, choice: Choice) -> None:
        with internals.unobserved():
            tensor = tensor.detach()
        with flight.lock:
            if flight.over.is_set():
                self._measure(known, tensor, choice)
            else:
                flight.expected[known.id] = known, tensor, choice

    def before_use(self, tensor: torch.Tensor, by_collective: bool) -> None:
        """An operator is about to use the tensor, so on a device its stream has been made to wait for the result."""
        for flight in list(self.flights) if has_storage(tensor) else ():
            if flight.writes(tensor):
                if flight.has_arrived() or (flight.future is None and not by_collective):
                    self.land(flight)
                elif by_collective:
                    self._give_up(flight, "another collective took them before they had arrived")

    def waited_for(self, tensor: torch.Tensor) -> None:
        if has_storage(tensor):
            self._arrived.add(tensor.untyped_storage())
            for flight in list(self.flights):
                if flight.functional and flight.writes(tensor, anywhere_in_storage=True):
                    self.land(flight)

    def land(self, flight: Flight) -> None:
        """Any thread may call it. It returns once the results are measured, so that the caller may overwrite them."""
        with flight.lock:
            try:
                if flight.future is not None and flight.future.done():
                    flight.future.value()
            except Exception:
                self._give_up(flight, "the collective failed")
            for expected in flight.expected.values():
                self._measure(*expected)
            self._arrived.update(storage for span in flight.spans if (storage := span[0]()) is not None)
            self._release(flight)

    def end_step(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for flight in list(self.flights):
            if flight.future is not None and flight.expected:
                flight.over.wait(max(0.0, deadline - time.monotonic()))
            if flight.has_arrived():
                self.land(flight)
            else:
                self._give_up(flight, "they were still in flight when their step ended")

    def close(self) -> None:
        for flight in list(self.flights):
            self._release(flight)
        while self._undo:
            self._undo.popitem()[1]()

    def _give_up(self, flight: Flight, reason: str) -> None:
        with flight.lock:
            if flight.expected:
                self._meter.note(f"Some results of collectives were not measured: {reason}.")
            flight.expected = {}
            if flight.future is None:  # otherwise its callback will tell when the memory may be read again
                self._release(flight)

    def _release(self, flight: Flight) -> None:
        flight.expected, flight.work, flight.future = {}, None, None
        self.flights.pop(flight, None)
        flight.over.set()

    def _measure(self, deferred: Known, tensor: torch.Tensor, choice: Choice) -> None:
        known = self._meter.describe(tensor, geometry_of(tensor), deferred.role)
        line = known.line
        line.previous, line.producer, line.shard = deferred.id, deferred.line.producer, deferred.line.shard
        line.base = deferred.line.base
        self._meter.measure(known, tensor, choice)

    def _after_work(self, work: Any) -> None:
        for flight in list(self.flights):
            if flight.work is work:
                self.land(flight)

    def _wrap(self, owner: type, method: str, afterwards: Callable[[Any], None]) -> None:
        """Have the user's own wait tell us. It is patched on first need, so other runs never see it."""
        if (owner, method) not in self._undo:
            self._undo[owner, method] = patches.observe_waits(owner, method, afterwards)
