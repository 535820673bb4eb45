"""Reads the folder of one process."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path

from npu_probe.errors import DumpError
from npu_probe.storage import format as fmt
from npu_probe.storage.folder import read_header
from npu_probe.storage.format import CallLine, Closed, FileEntry, Line, Note, Reopened, StepEnd, StepEntry, StepStart
from npu_probe.storage.lines import LineDecoder
from npu_probe.storage.records import Record
from npu_probe.storage.step import build_records
from npu_probe.storage.tensors import TensorStore

_INDEX = LineDecoder[Line](StepEntry | FileEntry | Note | fmt.Alert | fmt.WatchEntry | Closed | Reopened)
_RECORDS = LineDecoder[Line](fmt.ValueLine | CallLine[int] | fmt.SourceLine | StepStart | StepEnd)


class ProcessDump:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header = read_header(folder)
        self.complete = True
        self.warnings: list[str] = []
        self.alerts: list[fmt.Alert] = []
        self.watched: list[fmt.WatchEntry] = []
        self.starts: dict[int, StepEntry] = {}
        if not self._read_index():
            if self.complete:
                self._damaged(f"{folder} is incomplete: its process was killed, ran out of disk, or is still running.")
            self._find_unlisted_steps()
        places = [(entry.segment, entry.offset) for entry in self.starts.values()]
        self._next_start = dict(zip(self.starts, places[1:], strict=False))

    def read_step(self, step: int, rank: int) -> list[Record]:
        return build_records(self.step_lines(step, _RECORDS), step, rank, TensorStore(self.folder))

    def step_lines(self, step: int, decoder: LineDecoder[Line]) -> list[Line]:
        """Markers included. The decoder must know those of a step's start and end."""
        lines = list(itertools.chain.from_iterable(self._stretches(self.starts[step], decoder)))
        foreign = [line for line in lines if type(line) is StepStart and line.step != step]
        if foreign:
            del lines[lines.index(foreign[0]) :]
        self._check_end(step, lines[-1] if lines else None)
        return lines

    def scan_step(self, step: int) -> Iterator[tuple[int, int, Line]]:
        """The same lines one at a time, each after its segment and offset."""
        stop, last = self._next_start.get(step), None
        for segment, offset, line in self._lines_from(self.starts[step]):
            if (type(line) is StepStart and line.step != step) or (stop is not None and (segment, offset) >= stop):
                break
            last = line
            yield segment, offset, line
        self._check_end(step, last)

    def lines_at(self, places: Iterable[tuple[int, int]]) -> Iterator[Line]:
        """Lines that `scan_step` has found, by segment and offset."""
        for segment, in_segment in itertools.groupby(places, operator.itemgetter(0)):
            path = self.folder / fmt.segment_name(segment)
            try:
                with path.open("rb") as file:
                    for _, offset in in_segment:
                        file.seek(offset)
                        if (line := _RECORDS.decode(file.readline())) is not None:
                            yield line
            except (OSError, ValueError):
                raise DumpError(f"{path} changed while it was being read. Open the dump again.") from None

    def _check_end(self, step: int, last: Line | None) -> None:
        """A step goes on after a marker that a flush wrote, so only the last line counts."""
        if self.complete and type(last) is not StepEnd:
            self._damaged(f"Step {step} in {self.folder} has no end marker, so the dump is incomplete.")

    def _damaged(self, message: str) -> None:
        self.complete = False
        if message not in self.warnings:
            self.warnings.append(message)

    def _read_index(self) -> bool:
        closed = False
        for _, line in self._lines(fmt.INDEX_FILE, 0, _INDEX):
            if isinstance(line, StepEntry):
                self.starts[line.step] = line
            elif isinstance(line, FileEntry):
                self._check_size(line)
            elif isinstance(line, Note):
                self.warnings.append(line.message)
                self.complete &= not line.lost
            elif isinstance(line, fmt.Alert):
                self.alerts.append(line)
            elif isinstance(line, fmt.WatchEntry):
                self.watched.append(line)
            closed = isinstance(line, Closed) or (closed and not isinstance(line, Reopened))
        return closed

    def _check_size(self, entry: FileEntry) -> None:
        path = self.folder / entry.name
        if not path.is_file():
            self._damaged(f"{path} is missing, so the dump is incomplete. Copy the whole dump again.")
        elif (size := path.stat().st_size) < entry.size:
            self._damaged(f"{path} is truncated ({size:,} of {entry.size:,} bytes), so the dump is incomplete.")

    def _find_unlisted_steps(self) -> None:
        last = next(reversed(self.starts.values()), StepEntry(0, 0, 0))
        for segment, offset, line in self._lines_from(last):
            if isinstance(line, StepStart):
                self.starts[line.step] = StepEntry(line.step, segment, offset)

    def _stretches(self, start: StepEntry, decoder: LineDecoder[Line]) -> Iterator[Iterable[Line]]:
        """A step's lines in each segment. After a cut segment, the next one goes on in the middle of a later step."""
        last, stop = self._next_start.get(start.step, (None, None))
        for segment in itertools.count(start.segment) if last is None else range(start.segment, last + 1):
            name = fmt.segment_name(segment)
            if not (self.folder / name).exists():
                return
            yield self._stretch(
                name, start.offset if segment == start.segment else 0, stop if segment == last else None, decoder
            )

    def _stretch(self, name: str, first: int, stop: int | None, decoder: LineDecoder[Line]) -> Iterable[Line]:
        with contextlib.suppress(OSError), (self.folder / name).open("rb") as file:
            file.seek(first)
            lines = decoder.decode_all(file.read(-1 if stop is None else max(0, stop - first)))
            if lines is not None:
                return lines
        placed = self._lines(name, first, decoder)  # it says what is wrong
        return (line for _, line in itertools.takewhile(lambda each: stop is None or each[0] < stop, placed))

    def _lines_from(self, start: StepEntry) -> Iterator[tuple[int, int, Line]]:
        for segment in itertools.count(start.segment):
            name = fmt.segment_name(segment)
            if not (self.folder / name).exists():
                return
            for offset, line in self._lines(name, start.offset if segment == start.segment else 0, _RECORDS):
                yield segment, offset, line

    def _lines(self, name: str, offset: int, decoder: LineDecoder[Line]) -> Iterator[tuple[int, Line]]:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                file.seek(offset)
                for text in file:
                    try:
                        line = decoder.decode(text)
                    except ValueError:
                        line = None
                        if self.complete or text.endswith(b"\n"):  # a last line that was cut short is no news
                            self._damaged(f"{path} has damaged lines, so the dump is incomplete. Copy it again.")
                    if line is not None:
                        yield offset, line
                    offset += len(text)
        except FileNotFoundError:
            return
        except OSError as error:
            raise DumpError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
