"""Reads chosen records of a step without holding the rest, for `show`.

A record depends on lines anywhere in its step: a deferred value is measured by a later call, and a module is recorded
after the values that it made. So one pass notes where each line lies, in about 100 bytes a record, and only the lines
that the chosen records need are read again.
"""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from npu_probe.errors import DumpError
from npu_probe.storage.format import RECORD_KINDS, CallLine, Line, SourceLine, ValueLine
from npu_probe.storage.process import ProcessDump
from npu_probe.storage.records import Record, matches_any
from npu_probe.storage.step import build_records, next_name, spell_name
from npu_probe.storage.tensors import TensorStore

_RECORDS_AT_ONCE = 1000
_NONE = -1  # in place of an id


class _Column:
    """Integers by row, which can be searched once all have been added."""

    def __init__(self) -> None:
        self.cells = array("q")
        self._order = self._sorted = np.empty(0, np.int64)

    def rows_of(self, wanted: Iterable[int]) -> list[int]:
        if len(self._order) != len(self.cells):
            self._order = np.argsort(self.cells, kind="stable")
            self._sorted = np.asarray(self.cells)[self._order]
        keys = np.fromiter(wanted, np.int64)
        ranges = zip(self._sorted.searchsorted(keys), self._sorted.searchsorted(keys, "right"), strict=True)
        return [row for first, end in ranges for row in self._order[first:end].tolist()]


class _Lines:
    """The id and the place of each line of one kind."""

    def __init__(self) -> None:
        self.ids = _Column()
        self._segments, self._offsets = array("i"), array("q")

    def add(self, id: int, segment: int, offset: int) -> None:
        self.ids.cells.append(id)
        self._segments.append(segment)
        self._offsets.append(offset)

    def places(self, rows: Iterable[int]) -> list[tuple[int, int]]:
        return [(self._segments[row], self._offsets[row]) for row in sorted(rows)]


class Excerpt:
    """The records of a step that match a pattern, or all. They are as `Run.records` gives them, but for their links.

    `parent`, `forward` and a content's `producer` may be None. The producer's name is always there.
    """

    def __init__(self, process: ProcessDump, step: int, rank: int, pattern: str | None) -> None:
        self._process, self._step, self._rank = process, step, rank
        self._sources: list[Line] = []
        self._calls, self._values = _Lines(), _Lines()
        self._stems: list[str] = []  # of each call's name
        self._repeats = array("q")
        self._bases, self._previous = array("q"), _Column()  # of each value
        self._matching = array("q")  # rows of calls
        try:
            self._scan(pattern)
        except OverflowError:
            raise DumpError(f"Step {step} in {process.folder} has a damaged id. Copy the dump again.") from None

    def __len__(self) -> int:
        return len(self._matching)

    def records(self) -> Iterator[Record]:
        for first in range(0, len(self._matching), _RECORDS_AT_ONCE):
            yield from self._build(set(self._matching[first : first + _RECORDS_AT_ONCE]))

    def _scan(self, pattern: str | None) -> None:
        counts: dict[str, int] = {}
        stems: dict[str, str] = {}  # so that each is held once
        for segment, offset, line in self._process.scan_step(self._step):
            if type(line) is ValueLine:
                self._values.add(line.id, segment, offset)
                self._bases.append(_NONE if line.base is None else line.base)
                self._previous.cells.append(_NONE if line.previous is None else line.previous)
            elif type(line) is CallLine and line.kind in RECORD_KINDS:
                stem, repeat = next_name(line, counts)
                if pattern is None or matches_any(pattern, spell_name(stem, repeat), line.module, line.op):
                    self._matching.append(len(self._stems))
                self._calls.add(line.id, segment, offset)
                self._stems.append(stems.setdefault(stem, stem))
                self._repeats.append(repeat)
            elif type(line) is SourceLine:
                self._sources.append(line)

    def _build(self, rows: set[int]) -> list[Record]:
        calls = [line for line in self._process.lines_at(self._calls.places(rows)) if type(line) is CallLine]
        used = {port[1] for call in calls for port in (*call.inputs, *call.outputs)}
        values = list(self._process.lines_at(self._values.places(self._related_values(used))))
        producers = {line.producer for line in values if type(line) is ValueLine and line.producer is not None}
        others = set(self._calls.ids.rows_of(producers)) - rows
        names = {self._calls.ids.cells[row]: spell_name(self._stems[row], self._repeats[row]) for row in rows | others}
        lines = [*self._sources, *values, *calls, *self._process.lines_at(self._calls.places(others))]
        return build_records(lines, self._step, self._rank, TensorStore(self._process.folder), names)[: len(calls)]

    def _related_values(self, ids: set[int]) -> set[int]:
        """The rows of these values, of their bases, and of the earlier and later readings that merge with any."""
        rows: set[int] = set()
        while ids:
            found = {*self._values.ids.rows_of(ids), *self._previous.rows_of(ids)} - rows
            rows |= found
            columns = (self._values.ids.cells, self._bases, self._previous.cells)
            ids = {column[row] for row in found for column in columns} - {_NONE}
        return rows
