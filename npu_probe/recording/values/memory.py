"""What we know about each live storage. No tensor or storage is kept alive for it."""

import bisect
import functools
import itertools
import operator
import threading
import weakref
from types import MethodType
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch

from npu_probe.short_path import share, with_shared_slots
from npu_probe.storage.format import ValueLine
from npu_probe.storage.geometry import extent, footprint, is_dense, walk

Geometry = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]  # offset, shape, stride, dtype
_MOST_TRACKED_ELEMENTS = 2**26
_REMEMBERED_GEOMETRIES = 4096  # a model uses the same few again and again
_MOST_SCANNED_VALUES = 16  # a storage with more gets an index
_start = operator.itemgetter(0)


@with_shared_slots
class Known:
    """A value that is in the dump. The writer replaces this object by its `id`."""

    __slots__ = (
        "base", "borrows", "checked_at", "fingerprint", "id", "line", "measured", "role", "sample", "saved", "version",
    )  # fmt: skip

    def __init__(self, line: ValueLine, role: str) -> None:
        self.id = line.id
        self.line = line
        self.role = role
        self.base: Known | None = None
        self.borrows = False  # a view that holds all the elements of its base
        self.fingerprint: str | None = None  # known at once on the CPU only
        self.sample: str | None = None  # the fingerprint of a few elements of a parameter
        self.checked_at: int | None = None  # `Values.doubts` when it was measured; None if it needs a second look
        self.measured = False
        self.saved = False
        self.version = -1


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype


@functools.lru_cache(_REMEMBERED_GEOMETRIES)
def byte_range(geometry: Geometry) -> tuple[int, int]:
    offset, shape, stride, dtype = geometry
    return offset * dtype.itemsize, (offset + extent(shape, stride)) * dtype.itemsize


@functools.lru_cache(_REMEMBERED_GEOMETRIES)
def relation(view: Geometry, base: Geometry) -> Literal["same order", "other order", "part", "outside"]:
    """What a view holds of its base's elements."""
    (start, end), (base_start, base_end) = byte_range(view), byte_range(base)
    if start < base_start or end > base_end:
        return "outside"
    if start == base_start and walk(view[1], view[2]) == walk(base[1], base[2]):
        return "same order"
    return (
        "other order" if start == base_start and footprint(view[1], view[2]) == footprint(base[1], base[2]) else "part"
    )


class Unwritten:
    """Which elements of an `empty` buffer have been written since."""

    def __init__(self, geometry: Geometry, size: int, fingerprint: str | None) -> None:
        self.geometry = geometry
        self.fingerprint = fingerprint  # of the whole buffer; it shows a write that we did not see
        self.changed = False  # that fingerprint no longer holds
        self.indexed = False  # an indexed write has filled parts that we cannot tell
        self._size = size
        self._written: npt.NDArray[np.bool_] | None = None

    @property
    def untouched(self) -> bool:
        return self._written is None

    def write(self, geometry: Geometry, storage_size: int) -> bool:
        """Returns whether the whole buffer is written now."""
        if byte_range(geometry) == (0, storage_size) and is_dense(geometry[1], geometry[2]):
            return True
        self.fingerprint = None
        elements = self._size // self.geometry[3].itemsize
        if self._written is None and elements <= _MOST_TRACKED_ELEMENTS:
            self._written = np.zeros(elements, np.bool_)
        part = self._part(geometry)
        if part is None or self._written is None:
            return False
        part[...] = True
        return bool(self._written[-1] and self._written.all())

    def covers(self, geometry: Geometry) -> bool:
        part = self._part(geometry)
        return part is not None and bool(part.all())

    def _part(self, geometry: Geometry) -> npt.NDArray[np.bool_] | None:
        offset, shape, stride, dtype = geometry
        if self._written is None or dtype.itemsize != self.geometry[3].itemsize or byte_range(geometry)[1] > self._size:
            return None
        return np.lib.stride_tricks.as_strided(self._written[offset:], shape, stride)


class RangeIndex:
    """Finds the values of a storage that a write overlaps, without looking at all. `out[t] = ...` leaves one a row.

    Byte ranges are kept sorted by start, in one list for each power of two of their length. A range that reaches a
    given byte then starts within a known distance of it.
    """

    def __init__(self, values: dict[Geometry, Known]) -> None:
        self.values = values
        self._listed: set[Geometry] = set()
        self._by_length: dict[int, list[tuple[int, int, Geometry]]] = {}
        self._lock = threading.Lock()

    def remove_overlapping(self, start: int, end: int) -> None:
        with self._lock:
            self._catch_up()
            for bits, ranges in self._by_length.items():
                first = bisect.bisect_right(ranges, start - 2**bits, key=_start)
                last = bisect.bisect_left(ranges, end, key=_start)
                near = ranges[first:last]
                ranges[first:last] = [each for each in near if each[1] <= start]
                for _, other_end, geometry in near:
                    if other_end > start:
                        self._listed.discard(geometry)
                        self.values.pop(geometry, None)

    def _catch_up(self) -> None:
        """New values stand last in their dict, so adding one costs nothing here. All are searched if a thread raced."""
        for count in (max(0, len(self.values) - len(self._listed)), None):
            if len(self.values) == len(self._listed):
                return
            for geometry in list(itertools.islice(reversed(self.values), count)):
                if geometry not in self._listed:
                    start, end = byte_range(geometry)
                    self._listed.add(geometry)
                    ranges = self._by_length.setdefault((end - start).bit_length(), [])
                    bisect.insort(ranges, (start, end, geometry), key=_start)


@with_shared_slots
class Memory:
    __slots__ = ("epoch", "index", "names", "reference", "role", "unwritten", "values", "writer", "written_before")

    def __init__(self, reference: "weakref.ref[Any]", epoch: int) -> None:
        self.reference = reference
        self.epoch = epoch
        self.values: dict[Geometry, Known] = {}
        self.index: RangeIndex | None = None
        self.role: str | None = None  # "parameter" or "buffer"
        self.names: dict[int, str] = {}  # by offset, because a flat buffer holds many parameters
        self.unwritten: Unwritten | None = None
        self.writer: int | None = None  # the last call that wrote to any part of it
        self.written_before = False  # by the run, in an earlier step or while we were not looking

    def overwrite(self, geometry: Geometry, storage_size: int, whole: bool) -> None:
        """Forget the values that share bytes with `geometry`. Unless `whole`, we cannot tell which were written."""
        start, end = byte_range(geometry)
        index, values = self.index, self.values
        if index is None or index.values is not values:  # the dict is replaced at each step
            index = self.index = RangeIndex(values) if len(values) > _MOST_SCANNED_VALUES else None
        if index is not None:
            index.remove_overlapping(start, end)
        else:
            for other in list(values):
                other_start, other_end = byte_range(other)
                if other == geometry or (other_start < end and start < other_end):
                    values.pop(other, None)
        if self.unwritten is not None:
            if not whole:
                self.unwritten.fingerprint = None
                self.unwritten.indexed = True
            elif self.unwritten.write(geometry, storage_size):
                self.unwritten = None


@with_shared_slots
class Memories:
    __slots__ = ("_by_id", "_epoch", "_forget")

    def __init__(self) -> None:
        self._by_id: dict[int, Memory] = {}
        self._epoch = 0
        self._forget = self._by_id.pop

    def forget_values(self) -> None:
        self._epoch += 1

    def clear(self) -> None:
        self._by_id.clear()

    def alive(self) -> list[tuple[torch.UntypedStorage, Memory]]:
        memories = list(self._by_id.values())
        return [(storage, memory) for memory in memories if (storage := memory.reference()) is not None]

    def of(self, storage: torch.UntypedStorage) -> Memory:
        key = id(storage)  # torch keeps a storage's Python object alive as long as the storage
        memory = self._by_id.get(key)
        if memory is None:
            remover = MethodType(self._forget, key)  # `pop(key, reference)`, with no Python frame
            memory = self._by_id.setdefault(key, Memory(weakref.ref(storage, remover), self._epoch))
        return memory if memory.epoch == self._epoch else self.refreshed(memory)

    def refreshed(self, memory: Memory) -> Memory:
        if memory.epoch != self._epoch:
            memory.epoch = self._epoch
            memory.written_before |= memory.writer is not None
            memory.writer = None
            memory.values = {}
        return memory


share(blank_known=Known(ValueLine(0, (), "", ""), ""), blank_memory=Memory(weakref.ref(Memory), 0))
share(MethodType=MethodType, relation=relation, byte_range=byte_range)
