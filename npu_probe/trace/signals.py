"""Decides which record each wait is for. A dump does not say so where a handle is recorded more than once."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from npu_probe.trace.tasks import RECORD, RESET, WAIT, Handle, Task

# In software mode an event is a word in memory, and its two ends may be named either way.
_OTHER_FAMILY = {"event": "memory", "memory": "event"}


@dataclass(slots=True)
class _Reader:
    """One stream's waits on one signal."""

    waits: list[Task] = field(default_factory=list)
    after_reset: set[Task] = field(default_factory=set)  # the stream has reset the signal since its previous wait
    was_reset: bool = False
    cursor: int = 0
    record: Task | None = None  # of the previous wait


class Signal:
    """One handle, for the usual case of a single record and no reset: every wait is for that record."""

    __slots__ = ("is_guess", "issued", "records")

    def __init__(self, records: list[Task]) -> None:
        self.records = records
        self.issued: list[Task] = []  # the records that have been laid out, in that order
        self.is_guess = False

    def issue(self, record: Task) -> None:
        self.issued.append(record)

    def next_record(self) -> Task:
        return self.records[0]

    def is_exhausted(self) -> bool:
        return len(self.issued) == len(self.records)

    def take(self, wait: Task) -> Task | None:
        """The wait's record, if that has been laid out."""
        return self.latest(wait)

    def latest(self, wait: Task) -> Task | None:
        """What lets the wait pass if no further record can come."""
        return self.issued[-1] if self.issued else None


class ReusedSignal(Signal):
    """A handle that is used in rounds: a stream's nth wait is for the nth record."""

    __slots__ = ("_readers", "_repeats", "_sole_writer", "_taken", "_unissued")

    def __init__(self, records: list[Task], uses: list[Task]) -> None:
        super().__init__(records)
        self._unissued = dict.fromkeys(reversed(records))
        self._readers: defaultdict[int, _Reader] = defaultdict(_Reader)
        for task in uses:
            reader = self._readers[task.stream]
            if task.role == WAIT:
                if reader.was_reset and reader.waits:
                    reader.after_reset.add(task)
                reader.waits.append(task)
            reader.was_reset = task.role == RESET
        written = Counter(record.stream for record in records)
        self._sole_writer = records[0].stream if len(written) == 1 else None
        self._repeats: set[Task] = set()  # waits in the same round as the one before
        rounds, complete = [], True
        for stream, reader in self._readers.items():
            offered = len(records) - (0 if stream == self._sole_writer else written[stream])
            if reader.after_reset and len(reader.waits) > offered:
                self._repeats.update(wait for wait in reader.waits[1:] if wait not in reader.after_reset)
            if reader.waits:
                rounds.append(sum(wait not in self._repeats for wait in reader.waits))
                complete &= rounds[-1] == offered
        # With as many rounds as records, the streams share the records out among them.
        self._taken: set[Task] | None = set() if sum(rounds) == len(records) else None
        self.is_guess = len(records) > 1 and not complete

    def issue(self, record: Task) -> None:
        super().issue(record)
        del self._unissued[record]

    def next_record(self) -> Task:
        return next(reversed(self._unissued))

    def take(self, wait: Task) -> Task | None:
        reader = self._readers[wait.stream]
        if wait in self._repeats:
            return reader.record
        reader.record = None
        while reader.record is None and reader.cursor < len(self.issued):
            record = self.issued[reader.cursor]
            reader.cursor += 1
            is_own = record.stream == wait.stream != self._sole_writer
            if not is_own and record not in (self._taken or ()):
                reader.record = record
                if self._taken is not None:
                    self._taken.add(record)
        return reader.record

    def latest(self, wait: Task) -> Task | None:
        return None if wait in self._readers[wait.stream].after_reset else super().latest(wait)


def find_signals(streams: list[list[Task]]) -> dict[Handle | None, Signal]:
    """For each handle that is recorded."""
    records: defaultdict[Handle, list[Task]] = defaultdict(list)
    uses: defaultdict[Handle, list[Task]] = defaultdict(list)
    controls = [(task, task.handle) for tasks in streams for task in tasks if task.handle is not None]
    for task, handle in controls:
        if task.role == RECORD:
            records[handle].append(task)
    for task, handle in controls:
        if task.role != RECORD:
            if handle not in records:
                handle = task.handle = Handle(handle.pid, _OTHER_FAMILY.get(handle.family, handle.family), handle.id)
            uses[handle].append(task)
    signals: dict[Handle | None, Signal] = {}
    for handle, tasks in records.items():
        used = uses.get(handle, [])
        is_simple = len(tasks) == 1 and (len(used) < 2 or all(task.role == WAIT for task in used[:-1]))
        signals[handle] = Signal(tasks) if is_simple else ReusedSignal(tasks, used)
    return signals
