"""Decides when a tensor's content is a new value, and which call produced it.

NumPy, `.data` and hand-written kernels write without a trace, so an activation is checked whenever a call
reads it. Parameters and buffers are trusted until the step ends or we see a write.

On a device a check costs as much as a summary. There a module's edge checks always, and an operator only if a kernel
that we cannot see into may have run since the last check.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch

from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors
from npu_probe.recording.values.arrivals import Arrivals, Flight
from npu_probe.recording.values.measuring import Meter, why_unread
from npu_probe.recording.values.memory import (
    Geometry,
    Known,
    Memories,
    Memory,
    Unwritten,
    byte_range,
    geometry_of,
    relation,
)
from npu_probe.recording.values.readable import FREED, Readable, is_ordinary, make_readable, shape_of
from npu_probe.short_path import accelerated, share, with_shared_slots
from npu_probe.storage import format as fmt
from npu_probe.storage.format import Port
from npu_probe.storage.geometry import extent, is_dense
from npu_probe.summary import native
from npu_probe.summary.layout import has_host_memory

_WHOLLY_SAMPLED = 4096
_SAMPLES = 64
_BASE_CHECK_FACTOR = 4  # a base more than this much larger than its view is not read to check the view


class Place:
    """A readable tensor, and where its data lies."""

    __slots__ = ("geometry", "memory", "shard", "size", "tensor", "unwaited")

    def __init__(
        self, tensor: torch.Tensor, memories: Memories, shard: fmt.Shard | None = None, unwaited: bool = False
    ) -> None:
        storage = tensor.untyped_storage()
        self.tensor = tensor
        self.memory: Memory = memories.of(storage)
        self.size = storage.nbytes()
        self.geometry: Geometry = (int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)
        self.shard = shard
        self.unwaited = unwaited

    def holds(self, geometry: Geometry) -> bool:
        """Whether the storage reaches that far. FSDP shrinks storages under live tensors."""
        return byte_range(geometry)[1] <= self.size or 0 in geometry[1]


@with_shared_slots
class Values:
    __slots__ = (
        "_allocated", "_doubting", "_has_short_path", "_sees_writes", "all_ordinary", "arrivals", "doubts", "forget",
        "memories", "meter",
    )  # fmt: skip

    def __init__(self, meter: Meter, sees_writes: bool, has_short_path: bool = False) -> None:
        self._has_short_path = has_short_path and native.AVAILABLE
        self.meter = meter
        self.memories = Memories()
        self._sees_writes = sees_writes
        self.forget = self.memories.forget_values
        self.arrivals = Arrivals(meter)
        self.all_ordinary = True  # no tensor so far was lazily negated or otherwise unusual
        self.doubts = 0
        self._doubting: list[None] = []  # an entry for each `doubting` that is open, on any thread
        self._allocated: Memory | None = None  # by the latest `empty` on a device, until we know who fills it

    def doubt(self) -> None:
        """A kernel that we cannot see into has run, and may have written to any tensor."""
        self.doubts += 1

    @contextlib.contextmanager
    def doubting(self) -> Iterator[None]:
        """Such kernels may run between any two operators."""
        self._doubting.append(None)
        try:
            yield
        finally:
            self.doubt()
            self._doubting.pop()

    def close(self) -> None:
        self.arrivals.close()
        self.memories.clear()

    def name_constant(self, tensor: torch.Tensor, role: str, name: str) -> None:
        _name(self._place(tensor), role, name)

    def name_of(self, tensor: torch.Tensor) -> str | None:
        place = self._place(tensor)
        return place.memory.names.get(place.geometry[0]) if isinstance(place, Place) else None

    @accelerated
    def read(
        self, tensor: torch.Tensor, role: str, choice: Choice, producer: int | None = None, doubt: bool = False
    ) -> Known:
        """The value that a call reads.

        A module names itself as `producer` of whatever is new in its result. With `doubt`, a constant is checked too.
        """
        return self._read(tensor, self._place(tensor), role, choice, producer, doubt)

    def read_operand(self, tensor: torch.Tensor, role: str, choice: Choice) -> Known:
        """The value that an operator reads."""
        if tensor.is_cpu:
            return self.read(tensor, role, choice)
        self._note_allocation(None)
        place = self._place(tensor)
        if isinstance(place, Place) and not (self._doubting or self.arrivals.flights or place.unwaited or place.shard):
            known = place.memory.values.get(place.geometry)
            is_checked = known is not None and known.checked_at == self.doubts and place.memory.role is None
            if known and is_checked and known.version == internals.version(tensor) and (known.saved or not choice.save):
                return known
        return self._read(tensor, place, role, choice, None, False)

    @accelerated
    def read_all(self, tensors: Tensors, role: str, choice: Choice, producer: int | None = None) -> list[Port[Known]]:
        """The values that a call reads, as its ports."""
        values = ((path, self.read(tensor, role, choice, producer)) for path, tensor in tensors)
        return [(path, known, known.role, False) for path, known in values]

    def read_apart(
        self, tensor: torch.Tensor, role: str, choice: Choice, producer: int | None = None, status: str = fmt.MEASURED
    ) -> Known:
        """A value of its own, whatever is known of its memory."""
        if is_ordinary(tensor):
            return self._untracked(tensor, Readable(tensor), role, choice, producer, status)
        with internals.unobserved():
            readable = make_readable(tensor)
        return self._untracked(tensor, readable, role, choice, producer, status)

    def fingerprint_now(self, tensor: torch.Tensor, known: Known) -> str | None:
        """Of a CPU tensor that was just read as `known`. A parameter or buffer may have been taken on trust."""
        if known.line.status in (fmt.SKIPPED, fmt.DEFERRED) or not is_ordinary(tensor):
            return None
        if known.fingerprint is not None and known.role not in ("parameter", "buffer"):
            return known.fingerprint
        return self.meter.fingerprint(tensor, geometry_of(tensor))

    def is_partly_unwritten(self, tensor: torch.Tensor) -> bool:
        """Whether it may hold leftovers from `empty`."""
        place = self._place(tensor)
        unwritten = place.memory.unwritten if isinstance(place, Place) else None
        return unwritten is not None and not unwritten.covers(geometry_of(tensor))

    @accelerated
    def read_constant(self, tensor: torch.Tensor, role: str, choice: Choice, module_path: str, name: str) -> Known:
        """Name a parameter or buffer, and read it."""
        place = self._place(tensor)
        _name(place, role, f"{module_path}.{name}" if module_path else name)
        return self._read(tensor, place, role, choice, None, False)

    def _read(
        self,
        tensor: torch.Tensor,
        place: Place | Readable,
        role: str,
        choice: Choice,
        producer: int | None,
        doubt: bool,
    ) -> Known:
        if not isinstance(place, Place):
            return self._untracked(tensor, place, role, choice, producer)
        memory = place.memory
        known = memory.values.get(place.geometry)
        is_new = known is None
        if known is not None and place.shard is not None and place.shard != known.line.shard:
            # As a shard it is a value of its own, whose sketch uses the indices of the whole tensor.
            # The storage's last writer may have written another shard, as in FSDP's flat buffer of gradients.
            origin = known.line.producer if known.line.producer is not None else memory.writer
            known, producer = None, producer if origin is None else origin
        if (self.arrivals.flights or place.unwaited) and (
            flight := self.arrivals.carrying(place.tensor, place.unwaited)
        ):
            return self._expect(place, known, role, choice, memory.writer if producer is None else producer, flight)
        usable = known is not None and (known.saved or not choice.save)
        if usable and known and memory.role is not None and not doubt and self._is_trusted(place, known):
            return known
        status = fmt.MEASURED if memory.unwritten is None else self._unwritten_status(place, memory.unwritten)
        if known is not None and not known.measured:
            # An unseen kernel may have written the very bytes that were there, so even unwritten memory is measured.
            if status == fmt.UNINITIALISED:
                known = None
            elif known.line.status == fmt.SKIPPED:  # nothing to hold it against, so no unseen write
                producer = producer if known.line.producer is None else known.line.producer
                known = None
        if known is None:
            fresh = self._new(place, role, memory.writer if producer is None else producer)
            fresh.line.status = status
            if memory.writer is None or (producer is not None and is_new):
                memory.writer = producer
            return self._measure(place, fresh, choice)
        if (
            known.fingerprint is not None
            and usable
            and self.meter.fingerprint(place.tensor, place.geometry) == known.fingerprint
        ):
            return known
        return self._read_again(place, known, status, choice, producer)

    @accelerated
    def glance(self, tensor: torch.Tensor, role: str, choice: Choice) -> Known:
        """The value that a call refers to without reading it all, such as the input of a view operator."""
        place = self._place(tensor)
        if not isinstance(place, Place):
            return self._untracked(tensor, place, role, choice, None)
        known = place.memory.values.get(place.geometry)
        # Only through the parameter itself: FSDP takes views of its memory while that is newly allocated and unfilled.
        if _is_parameter(tensor) and (known is None or known.base is None):
            unwritten = place.memory.unwritten
            if unwritten is not None and self._unwritten_status(place, unwritten) == fmt.UNINITIALISED:
                return known or self._unread(place, role, fmt.UNINITIALISED, place.memory.writer)
            return self._read(tensor, place, role, choice, None, False)  # once a step; its views borrow the summary
        return known or self._unread(place, role, fmt.DEFERRED, place.memory.writer)

    def destination(self, tensor: torch.Tensor, role: str) -> Known:
        """What a call is about to overwrite without reading it."""
        return self.meter.unmeasured(self._describe_any(tensor, role), fmt.DESTINATION)

    @accelerated
    def produce(self, tensor: torch.Tensor, role: str, choice: Choice, producer: int) -> Known:
        place = self._place(tensor)
        if not isinstance(place, Place):
            return self._untracked(tensor, place, role, choice, producer)
        if place.memory.values or place.memory.unwritten:
            self._overwrite(place, whole=True)
        place.memory.writer = producer
        return self._measure(place, self._new(place, role, producer), choice)

    def write_part(self, tensor: torch.Tensor, role: str, choice: Choice, producer: int) -> Known:
        """The result of an indexed write. It is measured when something reads it."""
        place = self._place(tensor)
        if not isinstance(place, Place):
            return self._untracked(tensor, place, role, choice, producer)
        self._overwrite(place, whole=False)
        place.memory.writer = producer
        return self._unread(place, role, fmt.DEFERRED, producer)

    def receive(self, tensor: torch.Tensor, role: str, choice: Choice, producer: int, flight: Flight) -> Known:
        """The result of a collective. It is measured when it has arrived."""
        place = self._place(tensor)
        if not isinstance(place, Place):
            reason = "a collective's result is measured only if it is a dense tensor"
            return self._untracked(tensor, Readable(None, reason), role, choice, producer)
        self._overwrite(place, whole=True)
        place.memory.writer = producer
        return self._expect(place, None, role, choice, producer, flight)

    def write_unrecorded(self, tensor: torch.Tensor, whole: bool) -> None:
        place = self._place(tensor)
        if isinstance(place, Place):
            self._overwrite(place, whole)
            place.memory.writer, place.memory.written_before = None, True

    def allocate(self, tensor: torch.Tensor) -> Place | None:
        """Mark the memory that `empty` or `resize_` returned."""
        place = self._place(tensor)
        if not isinstance(place, Place):
            return None
        if place.size and place.holds(place.geometry):
            fingerprint = self.meter.fingerprint(place.tensor, place.geometry)
            unwritten = place.memory.unwritten = Unwritten(place.geometry, place.size, fingerprint)
            if not tensor.is_cpu:
                self._note_allocation(place.memory)
            for geometry, known in list(place.memory.values.items()):  # `resize_` keeps what was there
                if known.line.status in (fmt.MEASURED, fmt.DEFERRED) and 0 not in geometry[1]:
                    unwritten.write(geometry, place.size)
        return place

    def uninitialised(self, tensor: torch.Tensor, role: str, producer: int) -> Known:
        place = self.allocate(tensor)
        if place is None:
            return self.meter.unmeasured(self._describe_any(tensor, role), fmt.UNINITIALISED)
        return self._unread(place, role, fmt.UNINITIALISED, producer)

    @accelerated
    def view(self, tensor: torch.Tensor, viewed: Known, role: str, choice: Choice, producer: int) -> Known:
        """The result of a view operator, which some of them copy after all."""
        place = self._place(tensor)
        if not isinstance(place, Place):
            return self._untracked(tensor, place, role, choice, producer)
        if not place.memory.values:
            return self.produce(tensor, role, choice, producer)
        base = viewed.base or viewed
        line = base.line
        base_geometry = (line.offset, line.shape, line.stride, place.geometry[3])
        holds = relation(place.geometry, base_geometry) if place.memory.values.get(base_geometry) is base else "outside"
        # Outside, or of another dtype. Nor may a view borrow the summary of leftovers, without their status.
        if holds == "outside" or (base.measured and line.status == fmt.UNINITIALISED):
            return self._unread(place, role, fmt.DEFERRED, producer)
        known = self.meter.describe(place.tensor, place.geometry, base.role)
        known.base, known.saved, known.version = base, base.saved, base.version
        known.line.producer, known.line.shard, known.line.base, known.line.name = (
            producer,
            place.shard,
            base.id,
            line.name,
        )
        known.borrows = base.measured and holds != "part"
        if holds == "same order":
            known.fingerprint, known.checked_at = base.fingerprint, base.checked_at
        self.meter.unmeasured(known, fmt.VIEW)
        if place.geometry != base_geometry:
            place.memory.values[place.geometry] = known
        return known

    def _note_allocation(self, memory: Memory | None) -> None:
        """If no operator has filled the one before, that may have been for a hand-written kernel."""
        before, self._allocated = self._allocated, memory
        if before is not None and before.unwritten is not None:
            self.doubt()

    def _place(self, tensor: torch.Tensor) -> Place | Readable:
        if is_ordinary(tensor):
            return Place(tensor, self.memories)
        self.all_ordinary = False
        try:
            with internals.unobserved():
                readable = make_readable(tensor)
                if readable.tensor is None or readable.temporary:
                    return readable
                return Place(readable.tensor, self.memories, readable.shard, readable.unwaited)
        except Exception as error:
            return Readable(None, why_unread(tensor, error))

    def _new(self, place: Place, role: str, producer: int | None) -> Known:
        memory = place.memory
        if memory.role is None and _is_parameter(place.tensor):
            memory.role = "parameter"
        known = self.meter.describe(place.tensor, place.geometry, memory.role or role)
        known.line.producer, known.line.shard = producer, place.shard
        known.line.carried = memory.written_before and producer is None
        if memory.role is not None:
            known.line.name = memory.names.get(place.geometry[0])
            known.version = internals.version(place.tensor)
        return known

    def _measure(self, place: Place, known: Known, choice: Choice) -> Known:
        if not place.holds(place.geometry):
            return self.meter.unmeasured(known, fmt.SKIPPED, FREED)
        if place.memory.role == "parameter" and not self._sees_writes:
            known.sample = self._sample(place)
        if self.meter.measure(known, place.tensor, choice).line.status == fmt.MEASURED and not place.tensor.is_cpu:
            known.checked_at, known.version = self.doubts, internals.version(place.tensor)
        place.memory.values[place.geometry] = known  # only now may other threads find it: its line is queued
        return known

    def _unread(self, place: Place, role: str, status: str, producer: int | None) -> Known:
        known = place.memory.values[place.geometry] = self.meter.unmeasured(self._new(place, role, producer), status)
        return known

    def _expect(
        self, place: Place, known: Known | None, role: str, choice: Choice, producer: int | None, flight: Flight
    ) -> Known:
        if known is None or known.measured:
            known = place.memory.values[place.geometry] = self._new(place, role, producer)
            self.meter.unmeasured(known, fmt.DEFERRED, "a collective had not delivered it when its step ended")
        self.arrivals.expect(flight, known, place.tensor, choice)
        return known

    def _is_trusted(self, place: Place, known: Known) -> bool:
        if not (known.measured or known.borrows) or known.line.status == fmt.UNINITIALISED:
            return False
        if self._sees_writes:
            return known.base is not None or known.version == internals.version(place.tensor)
        if known.fingerprint is not None and (place.memory.role == "buffer" or known.sample != self._sample(place)):
            return False
        return known.version == internals.version(place.tensor)

    def _sample(self, place: Place) -> str | None:
        """Shows at L0 a write through `.data` that changes a parameter throughout, without reading all of it."""
        return self.meter.fingerprint(place.tensor, _sampled(place.geometry))

    def _read_again(self, place: Place, known: Known, status: str, choice: Choice, producer: int | None) -> Known:
        """The reader merges the new value into `known` if they are equal, and else reports an unseen write."""
        fresh = self._new(place, known.role, producer)
        fresh.line.previous, fresh.line.status = known.id, status
        fresh.line.shard = known.line.shard  # an operator sees only the local tensor, but the sketch must be a shard's
        base = known.base
        if base is not None and not known.measured:
            unchanged = self._is_unchanged(place, base)
            if unchanged is not False:
                fresh.base, fresh.line.base = base, base.id
                fresh.saved = base.saved and unchanged is True
        return self._measure(place, fresh, choice)

    def _is_unchanged(self, place: Place, base: Known) -> bool | None:
        """Whether the base of a view still holds what we measured. None if that is too costly to find out."""
        geometry = (base.line.offset, base.line.shape, base.line.stride, place.geometry[3])
        start, end = byte_range(geometry)
        if base.fingerprint is None or end - start > _BASE_CHECK_FACTOR * place.tensor.nbytes or end > place.size:
            return None
        return self.meter.fingerprint(place.tensor, geometry) == base.fingerprint

    def _overwrite(self, place: Place, whole: bool) -> None:
        place.memory.overwrite(place.geometry, place.size, whole)

    def _unwritten_status(self, place: Place, unwritten: Unwritten) -> str:
        """How far memory that came from `empty` can be believed."""
        if unwritten.covers(place.geometry):
            return fmt.MEASURED
        if unwritten.fingerprint is not None and place.holds(unwritten.geometry):
            if not unwritten.changed:  # asked only until it has: a loop may read the buffer row by row
                if self.meter.fingerprint(place.tensor, unwritten.geometry) == unwritten.fingerprint:
                    return fmt.UNINITIALISED
                unwritten.changed = True
            if byte_range(place.geometry) == byte_range(unwritten.geometry) and is_dense(*place.geometry[1:3]):
                place.memory.unwritten = None  # filled by NumPy or a hand-written kernel, and used as a whole
                return fmt.MEASURED
            return fmt.UNVERIFIED
        unseen_write_possible = unwritten.untouched and not has_host_memory(place.tensor)
        return fmt.UNVERIFIED if unwritten.indexed or unseen_write_possible else fmt.UNINITIALISED

    def _describe_any(self, tensor: torch.Tensor, role: str) -> Known:
        stride = tensor.stride() if is_ordinary(tensor) else ()
        return self.meter.describe(tensor, (0, shape_of(tensor), stride, tensor.dtype), role)

    def _untracked(
        self,
        tensor: torch.Tensor,
        readable: Readable,
        role: str,
        choice: Choice,
        producer: int | None,
        status: str = fmt.MEASURED,
    ) -> Known:
        """A tensor whose memory does not simply hold its values is measured anew each time."""
        known = self._describe_any(tensor, role)
        known.line.producer, known.line.shard = producer, readable.shard
        if readable.tensor is None:
            return self.meter.unmeasured(known, fmt.SKIPPED, readable.reason)
        known.line.status, known.line.reason = status, readable.reason
        if readable.reason is not None and choice.save:
            self.meter.note(f"Some values were not saved: {readable.reason}.")
            choice = choice._replace(save=False)
        return self.meter.measure(known, readable.tensor, choice)


@functools.lru_cache(1024)
def _sampled(geometry: Geometry) -> Geometry:
    offset, shape, stride, dtype = geometry
    count = extent(shape, stride)
    step = 1 if count <= _WHOLLY_SAMPLED else count // _SAMPLES | 1  # odd, so that it is not always one column
    return offset, ((count + step - 1) // step,), (step,), dtype


def _name(place: Place | Readable, role: str, name: str) -> None:
    if isinstance(place, Place):
        place.memory.role = role
        place.memory.names.setdefault(place.geometry[0], name)


def _is_parameter(tensor: torch.Tensor) -> bool:
    kind = type(tensor)  # `isinstance` alone would run Parameter's metaclass, which is Python
    return kind is torch.nn.Parameter or (kind is not torch.Tensor and isinstance(tensor, torch.nn.Parameter))


share(sampled=_sampled, base_check_factor=_BASE_CHECK_FACTOR)
