"""Gives every task its times, once, in dependency order."""

import heapq
from collections import defaultdict

from npu_probe.trace.files import TraceError
from npu_probe.trace.signals import ReusedSignal, Signal, find_signals
from npu_probe.trace.tasks import GAP, RECORD, WAIT, Task

_LONGEST_CYCLE_SHOWN = 20


class Layout:
    """Each stream runs until a wait blocks it, and goes on when that wait's record has been laid out."""

    def __init__(self, streams: list[list[Task]]) -> None:
        self.record_of: dict[Task, Task | None] = {}  # for every wait
        self._streams = streams
        self._signals = find_signals(streams)
        self._position = [0] * len(streams)
        self._ready = [(0, stream) for stream in range(len(streams))]  # a heap by time
        self._blocked: dict[int, Task] = {}
        self._sleepers: defaultdict[Signal, set[int]] = defaultdict(set)
        while self._ready:
            self._run(heapq.heappop(self._ready)[1])
            if self._blocked and not self._ready:
                self._break_deadlock()

    def guessed(self) -> list[Task]:
        """A record of each handle whose pairs the dump leaves open."""
        return [signal.records[0] for signal in self._signals.values() if signal.is_guess]

    def _run(self, stream: int) -> None:
        tasks, first = self._streams[stream], self._position[stream]
        clock = tasks[first - 1].end + GAP if first else 0
        for position in range(first, len(tasks)):
            task = tasks[position]
            task.start = clock + task.extra_gap
            task.end = task.start + task.duration
            if task.role == RECORD or task.role == WAIT:
                self._position[stream] = position
                signal = self._signals.get(task.handle)
                if type(signal) is ReusedSignal and self._ready and self._ready[0] < (task.start, stream):
                    heapq.heappush(self._ready, (task.start, stream))  # its rounds go by time, so others come first
                    return
                if task.role == WAIT:
                    if not self._pass(task, signal):
                        return
                elif signal is not None:
                    signal.issue(task)
                    for sleeper in self._sleepers.pop(signal, ()):
                        self._wake(sleeper)
            clock = task.end + GAP

    def _pass(self, wait: Task, signal: Signal | None) -> bool:
        if signal is not None and wait not in self.record_of:
            taken = signal.take(wait)
            if taken is None and not signal.is_exhausted():
                self._blocked[wait.stream] = wait
                self._sleepers[signal].add(wait.stream)
                return False
            self.record_of[wait] = taken or signal.latest(wait)
        record = self.record_of.setdefault(wait, None)
        if record is not None and wait.start < record.end:
            wait.end = record.end
        return True

    def _wake(self, stream: int) -> None:
        heapq.heappush(self._ready, (self._blocked.pop(stream).start, stream))

    def _break_deadlock(self) -> None:
        """A wait may be for an earlier round than we took it for, or for a record made outside the graph."""
        cycle = self._cycle()
        for wait in (*(wait for wait, _ in cycle), *self._blocked.values()):
            signal = self._signals[wait.handle]
            record = signal.latest(wait)
            if record is not None or wait.event["name"].startswith("EXTERNAL_"):
                signal.is_guess |= record is not None
                self.record_of[wait] = record
                self._sleepers[signal].remove(wait.stream)
                self._wake(wait.stream)
                return
        links = [f"{wait} needs {record}" for wait, record in cycle[:_LONGEST_CYCLE_SHOWN]]
        if len(cycle) > _LONGEST_CYCLE_SHOWN:
            links.append(f"{len(cycle) - _LONGEST_CYCLE_SHOWN} more waits")
        raise TraceError(
            f"Its waits form a cycle: {', which comes after '.join(links)}, which comes after the first wait. "
            "Such a graph would hang: check the order of these calls in the captured code."
        )

    def _cycle(self) -> list[tuple[Task, Task]]:
        """Blocked waits, each with a record that the next one holds up."""
        path: dict[Task, Task] = {}
        wait = next(iter(self._blocked.values()))
        while wait not in path:
            path[wait] = self._signals[wait.handle].next_record()
            wait = self._blocked[path[wait].stream]
        return list(path.items())[list(path).index(wait) :]
