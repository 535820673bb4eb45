"""Appends to the files of one process's folder, within a disk budget. Used by the writer's thread alone."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt
import xxhash

from npu_probe.storage.format import (
    HEADER_FILE,
    INDEX_FILE,
    Closed,
    FileEntry,
    Line,
    Reopened,
    StepEnd,
    StepEntry,
    StepStart,
    segment_name,
    tensor_file_name,
)
from npu_probe.storage.lines import encode, encode_lines

SEGMENT_BYTES = 16 * 2**20
REMEMBERED_TENSORS = 2**16  # equal bytes are found among this many recently seen tensors
_HEADER_BYTES_PER_TENSOR = 128
_TYPICAL_LINE_BYTES = 640
_LINES_PER_WRITE = 256
_JOINED_BYTES = 256 * 2**10


class BudgetSpentError(Exception):
    pass


def _safetensors_header(tensors: Mapping[str, npt.NDArray[np.uint8]]) -> bytes:
    """Written here, because the library's older releases copy every tensor first, which doubles the queue."""
    entries, start = {}, 0
    for key, data in tensors.items():
        entries[key] = {"dtype": "U8", "shape": [data.nbytes], "data_offsets": [start, start + data.nbytes]}
        start += data.nbytes
    text = encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _joined(parts: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """The same bytes, with small parts joined: after each write, this thread has to take the GIL from the user's."""
    small = bytearray()
    for part in parts:
        if len(small) + len(part) > _JOINED_BYTES and small:
            yield memoryview(small)
            small = bytearray()
        if len(part) < _JOINED_BYTES:
            small += part
        else:
            yield part
    yield memoryview(small)


class DumpFiles:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._bytes_left = max_bytes - (folder / HEADER_FILE).stat().st_size
        self._segment = 0
        self._segment_size = 0
        self._empty_step: StepStart | None = None  # written only once the step has a line
        self._open_step: int | None = None  # begun, and not ended
        self._sealed = False
        self._tensor_file = 0
        self._unwritten: dict[str, npt.NDArray[np.uint8]] = {}
        self._file_of: OrderedDict[str, int] = OrderedDict()
        (folder / "records").mkdir()
        # Not the path: if the folder is removed and another run makes it again, our lines must not end up there.
        self._folder = os.open(folder, os.O_RDONLY)

    def add_tensor(self, data: npt.NDArray[np.uint8], waiting_lines: int) -> tuple[int, str]:
        """Where these bytes will be after the next `write`. Room is left for its lines: bytes alone are of no use."""
        key = xxhash.xxh3_128_hexdigest(data.data)
        if key in self._file_of:
            self._file_of.move_to_end(key)
        else:
            self._spend(data.nbytes + _HEADER_BYTES_PER_TENSOR, reserve=waiting_lines * _TYPICAL_LINE_BYTES)
            self._unwritten[key] = data
            self._file_of[key] = self._tensor_file
            if len(self._file_of) > REMEMBERED_TENSORS:
                self._file_of.popitem(last=False)
        return self._file_of[key], key

    def write(self, lines: Sequence[Line | msgspec.Raw]) -> None:
        """Tensors go first, so that no line points at bytes that are not on disk."""
        if lines and self._sealed:
            self._sealed = False
            self.index(Reopened())
        self._write_tensors()
        run: list[Line | msgspec.Raw] = []
        for line in lines:
            if type(line) is StepStart or type(line) is StepEnd:
                self._open_step = line.step if type(line) is StepStart else None
            elif self._open_step is None:
                continue  # a thread's value between two steps. If a recorded call uses it, its line comes again
            if type(line) is StepStart:
                self._empty_step = line
            elif self._empty_step is None:
                run.append(line)
            elif type(line) is not StepEnd:
                self._write_records(run)
                self.index(StepEntry(self._empty_step.step, self._segment, self._segment_size))
                run = [self._empty_step, line]
                self._empty_step = None
            if len(run) >= _LINES_PER_WRITE:
                self._write_records(run)
                run = []
        self._write_records(run)

    def index(self, line: Line) -> None:
        """The index is written also when the budget is spent: it has to say so."""
        data = encode_lines([line])
        self._bytes_left -= len(data)
        self._append(INDEX_FILE, data)

    def seal(self) -> None:
        """Make the dump whole as it stands. The next `write` reopens it, in the same step."""
        if self._sealed:
            return
        if self._open_step is not None and self._empty_step is None:
            self._write_records([StepEnd(self._open_step)])
        if self._segment_size:
            self.index(FileEntry(segment_name(self._segment), self._segment_size))
        self.index(Closed())
        self._sealed = True

    def close(self) -> None:
        self._end_segment()
        self.index(Closed())

    def release(self) -> None:
        os.close(self._folder)

    def _write_tensors(self) -> None:
        if not self._unwritten:
            return
        name = tensor_file_name(self._tensor_file)
        if not self._tensor_file:
            os.mkdir(os.path.dirname(name), dir_fd=self._folder)
        tensors, self._unwritten = self._unwritten, {}
        try:
            self._append(name, _safetensors_header(tensors), *(data.data for data in tensors.values()))
        except OSError:
            with contextlib.suppress(OSError):  # no line points at it, and a full disk needs the room for the note
                os.unlink(name, dir_fd=self._folder)
            raise
        self.index(FileEntry(name, os.stat(name, dir_fd=self._folder).st_size))
        self._tensor_file += 1

    def _write_records(self, lines: Sequence[Line | msgspec.Raw]) -> None:
        if not lines:
            return
        data = encode_lines(lines)
        fitting = data if len(data) <= self._bytes_left else data[: data.rfind(b"\n", 0, max(self._bytes_left, 0)) + 1]
        self._append(segment_name(self._segment), fitting)
        self._spend(len(data))
        self._segment_size += len(data)
        if self._segment_size >= SEGMENT_BYTES:
            self._end_segment()

    def _end_segment(self) -> None:
        if self._segment_size:
            self.index(FileEntry(segment_name(self._segment), self._segment_size))
            self._segment += 1
            self._segment_size = 0

    def _spend(self, size: int, reserve: int = 0) -> None:
        if size + reserve > self._bytes_left:
            raise BudgetSpentError
        self._bytes_left -= size

    def _append(self, name: str, *parts: bytes | memoryview) -> None:
        # No buffered file stays open: a forked child would flush its copy of the buffer a second time.
        descriptor = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666, dir_fd=self._folder)
        try:
            for part in _joined(parts):
                rest = memoryview(part)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
        finally:
            os.close(descriptor)
