"""The asynchronous writer: a thread behind a queue that is bounded in bytes."""

import contextlib
import errno
import math
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from npu_probe.errors import warn
from npu_probe.short_path import accelerated, share, with_shared_slots
from npu_probe.storage.files import BudgetSpentError, DumpFiles
from npu_probe.storage.format import SKIPPED, CallLine, Line, Note, ValueLine
from npu_probe.storage.lines import encode
from npu_probe.storage.replays import Replays
from npu_probe.summary import failures, streams
from npu_probe.summary.batches import Batch, PendingSummary
from npu_probe.summary.transfer import Snapshot, fetch

WRITE_INTERVAL = 0.25  # seconds; a kill loses about this much
CLOSING_PATIENCE = 30.0  # seconds for which closing waits for a device graph that has not ended
TENSOR_FILE_BYTES = 64 * 2**20
_WAKE_BYTES = 16 * 2**20  # copies that are written early leave their memory to the next, which saves the page faults
_LINE_BYTES = 1024  # roughly what a queued line holds in memory
_BATCH_LINES = 4096


class Unfinished(msgspec.Struct, gc=False):
    """A value whose summary or bytes the writer's thread still has to collect."""

    line: ValueLine
    summary: PendingSummary | None
    snapshot: Snapshot | None

    @property
    def nbytes(self) -> int:
        """The memory that this holds, on the host and on the device."""
        return (self.summary.nbytes if self.summary else 0) + (self.snapshot.nbytes if self.snapshot else 0)


# A callable runs on the writer's thread, once everything queued before it is on disk.
Item = Line | Unfinished | Callable[[], object]


@with_shared_slots
class Writer:
    """Once it has `failed`, it drops whatever it is given. It never raises into the caller."""

    __slots__ = (
        "_append", "_closing", "_files", "_gives_up", "_items", "_lock", "_max_bytes", "_most_lines", "_release",
        "_room", "_said", "_tensor_budget", "_tensor_bytes", "_thread", "_wake", "failed", "folder", "replays",
    )  # fmt: skip

    def __init__(
        self, folder: Path, max_bytes: int, queue_bytes: int, release: Callable[[], None] = lambda: None
    ) -> None:
        """`release` is called once nothing more will be written."""
        self._release = release
        self.folder = folder
        self.failed = False
        self._files = DumpFiles(folder, max_bytes)
        self._max_bytes = max_bytes
        self._most_lines = max(1, min(queue_bytes // 4 // _LINE_BYTES, 4 * _BATCH_LINES))
        self._tensor_budget = max(0, queue_bytes - self._most_lines * _LINE_BYTES)
        self._tensor_bytes = 0
        self._items: deque[Item | msgspec.Raw] = deque()
        self._append = self._items.append
        self._wake = threading.Event()
        self._lock = threading.RLock()
        self._room = threading.Condition(self._lock)
        self._closing = False
        self._gives_up = False
        self._said: set[str] = set()
        self.replays = Replays()
        self._thread = threading.Thread(target=self._run, name="npu_probe writer", daemon=True)
        self._thread.start()

    @accelerated
    def put(self, item: Item) -> None:
        if self._closing and threading.current_thread() is not self._thread:
            return
        if type(item) is Unfinished:
            self._append(item)
            # Counted here, not where the copy is made: one that an interrupt keeps from the queue must hold no room.
            with self._lock:
                self._tensor_bytes += item.nbytes
            if self._tensor_bytes > min(_WAKE_BYTES, self._tensor_budget // 2) and not self._wake.is_set():
                self._wake.set()
        else:
            # Encoded while it is in the cache. Queued as objects, lines would also bring on full garbage collections.
            is_final = type(item) is CallLine or (
                type(item) is ValueLine and (item.summary is None or item.summary.norm != math.inf)
            )
            self._append(msgspec.Raw(encode(item)) if is_final else item)
            if len(self._items) <= self._most_lines:
                return
        self.make_room()

    def make_room(self, replays_are_released: bool = False) -> None:
        """Wait until the queue is within its bounds. It overflows instead while a graph may be waiting for us."""
        is_waiting_needed = not self._has_room() and threading.current_thread() is not self._thread
        if is_waiting_needed and self.replays.have_ended(replays_are_released):
            self._wait_until(self._has_room)

    def take_snapshot(self, size: int, make: Callable[[], Snapshot]) -> Snapshot:
        """Wait until the queue has room for `size` bytes, and only then make the copy. Queue it next."""
        if self._tensor_bytes + size > self._tensor_budget and self.replays.have_ended():
            self._wait_until(lambda: self._tensor_bytes <= 0 or self._tensor_bytes + size <= self._tensor_budget)
        return make()

    def note(self, message: str, lost: bool = False) -> None:
        self.index(Note(message, lost))

    def index(self, line: Line) -> None:
        self.put(lambda: self._guarded(lambda: self._files.index(line)))

    def flush(self, whole: bool = False) -> None:
        """With `whole`, the dump then reads as complete, until more is written."""
        done = threading.Event()
        if whole:
            self.put(lambda: self._guarded(self._files.seal))
        self.put(done.set)
        self._wait_until(done.is_set)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(CLOSING_PATIENCE)
        if self._thread.is_alive() and not self.replays.have_ended():
            self._gives_up = True
        self._thread.join()

    def _has_room(self) -> bool:
        return len(self._items) <= self._most_lines and self._tensor_bytes <= self._tensor_budget

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        with self._room:
            while not ready() and self._thread.is_alive():
                self._wake.set()
                self._room.wait(WRITE_INTERVAL)

    def _run(self) -> None:
        streams.own_this_thread(lambda: self._gives_up)
        while not self._closing or self._items:
            if not self._items or not self._closing:
                self._wake.wait(WRITE_INTERVAL)
                self._wake.clear()
            # Only what is here now: chasing the producer would write one small file for each tensor.
            count = len(self._items)
            while count:
                count -= self._write_batch(min(count, _BATCH_LINES))
        self._guarded(self._files.close)
        self._files.release()
        self._release()

    def _write_batch(self, most: int) -> int:
        batch: list[Line | msgspec.Raw | Unfinished] = []
        callbacks: list[Callable[[], object]] = []
        size = 0
        for _ in range(most):
            item = self._items.popleft()
            if type(item) is msgspec.Raw or isinstance(item, Line):
                batch.append(item)
            elif isinstance(item, Unfinished):
                batch.append(item)
                if (size := size + item.nbytes) >= TENSOR_FILE_BYTES:
                    break
            else:
                callbacks.append(item)
        del item
        count = len(batch) + len(callbacks)
        self._guarded(lambda: self._write(batch))
        batch.clear()  # the copies are freed before their room is given back
        for callback in callbacks:
            self._guarded(callback, always=True)
        with self._room:
            self._tensor_bytes -= size
            self._room.notify_all()
        return count

    def _write(self, batch: list[Line | msgspec.Raw | Unfinished]) -> None:
        pending: dict[Batch, list[tuple[ValueLine, PendingSummary]]] = {}
        for item in batch:
            if type(item) is Unfinished and item.summary is not None:
                pending.setdefault(item.summary.batch, []).append((item.line, item.summary))
        for values in pending.values():
            self._collect_summaries(values)
        lines: list[Line | msgspec.Raw] = []
        try:
            for item in batch:
                if type(item) is Unfinished:
                    if item.snapshot is not None:
                        self._collect_bytes(item.line, item.snapshot, len(lines))
                    lines.append(item.line)
                else:
                    lines.append(item)  # type: ignore[arg-type]
        finally:
            self._files.write(lines)  # what came before a failure is kept

    def _collect_bytes(self, line: ValueLine, snapshot: Snapshot, waiting_lines: int) -> None:
        try:
            data = snapshot.wait()
        except RuntimeError as error:
            line.reason = self._device_failed("bytes", error)
        else:
            line.tensor = self._files.add_tensor(data, waiting_lines)

    def _device_failed(self, what: str, error: RuntimeError) -> str:
        """The calls that led to a device's failure are worth keeping, so writing goes on."""
        failures.hold(error)
        cause = str(error).partition("\n")[0]
        self._say("failed", f"The device did not deliver some values, so the dump is incomplete: {cause}", lost=True)
        return f"the device did not deliver the {what}: {cause}"

    def _say(self, topic: str, message: str, lost: bool) -> None:
        """Once for each topic, in the dump and on the console."""
        if topic not in self._said:
            self._said.add(topic)
            self._files.index(Note(message, lost))
            warn(message)

    def _collect_summaries(self, values: list[tuple[ValueLine, PendingSummary]]) -> None:
        try:
            summaries = fetch([pending for _, pending in values])
        except RuntimeError as error:
            for line, _ in values:
                line.status, line.reason = SKIPPED, self._device_failed("summary", error)
            return
        for (line, _), summary in zip(values, summaries, strict=True):
            line.summary = summary
            if summary.reason is not None:
                self._say(
                    summary.reason, f"Some values on {line.device} were measured in part: {summary.reason}.", False
                )

    def _guarded(self, action: Callable[[], object], always: bool = False) -> None:
        if self.failed and not always:
            return
        try:
            action()
        except BudgetSpentError:
            self._fail(f"max_bytes ({self._max_bytes:,}) is spent", "Raise max_bytes, or record less")
        except FileNotFoundError:
            self._fail("the folder was removed", "Leave it in place until the capture has closed")
        except Exception as error:
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "Free some space, or choose another dump_path" if is_full else "Choose another dump_path"
            self._fail(f"writing failed: {error}", remedy)

    def _fail(self, cause: str, remedy: str) -> None:
        if self.failed:
            return
        self.failed = True
        message = f"Recording to {self.folder} stopped, because {cause}. The dump is incomplete. {remedy}."
        with contextlib.suppress(OSError):  # without the note, the reader still sees that the dump was not closed
            self._files.index(Note(message, lost=True))
        warn(message)


share(Unfinished=Unfinished, Snapshot=Snapshot)
