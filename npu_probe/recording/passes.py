"""The backward passes that are running, in any thread."""

import itertools
from collections.abc import Callable, Iterator

from npu_probe.recording.context import Frame, ThreadState
from npu_probe.recording.shims import internals
from npu_probe.recording.threads import Threads
from npu_probe.short_path import with_shared_slots


@with_shared_slots
class BackwardPass:
    """One running call of `backward` or `grad`."""

    __slots__ = ("caller", "create_graph", "id")

    def __init__(self, id: int, caller: ThreadState, create_graph: bool) -> None:
        self.id = id  # a pass inside another, as under reentrant checkpointing, shares it
        self.caller = caller
        self.create_graph = create_graph


@with_shared_slots
class BackwardPasses:
    """Tells the code that runs in a backward pass which one it is in. On a device, backward has a thread of its own."""

    __slots__ = ("_ids", "_next_call_id", "_running", "_threads", "_unseen_id")

    def __init__(self, threads: Threads, next_call_id: Callable[[], int]) -> None:
        self._threads = threads
        self._next_call_id = next_call_id
        self._running: list[BackwardPass] = []
        self._ids = itertools.count()
        self._unseen_id = -1  # stands in where we do not see passes begin

    def is_inner(self, thread: ThreadState) -> bool:
        """Whether a pass that the thread began now would lie inside another."""
        return bool(thread.backward_depth or (internals.current_node() is not None and self._running))

    def begin(self, thread: ThreadState, create_graph: bool) -> BackwardPass:
        running = BackwardPass(self.current_id() if self.is_inner(thread) else next(self._ids), thread, create_graph)
        internals.set_backward_tag(running)
        self._running.append(running)
        thread.backward_depth += 1
        return running

    def end(self, running: BackwardPass) -> None:
        self._running.remove(running)
        running.caller.backward_depth -= 1

    def end_unseen(self) -> None:
        """For the compiled source, which learns only of a pass's end."""
        self._unseen_id -= 1

    def current(self) -> BackwardPass | None:
        running = self._running[:]
        if len(running) < 2:
            return running[0] if running else None
        if (tagged := internals.backward_tag()) in running:
            return running[running.index(tagged)]
        thread = self._threads.current()
        return next((each for each in reversed(running) if each.caller is thread), running[-1])

    def current_id(self) -> int:
        running = self.current()
        return self._unseen_id if running is None else running.id

    def forward_threads(self, thread: ThreadState) -> Iterator[ThreadState]:
        """Those that may have made the running node, the likeliest first. Each thread numbers its nodes from 0."""
        if thread.backward_depth:
            yield thread
        own = self.current_id()
        yield from (each.caller for each in reversed(self._running[:]) if each.id == own)
        yield from self._threads.alive()

    def record_id(self, frame: Frame | None) -> int | None:
        """The id of the backward record of a module call, which its operators need before it is complete."""
        while frame is not None and (frame.id is None or frame.path != frame.module_path):  # a stage has none
            frame = frame.outer
        if frame is None:
            return None
        pass_id = self.current_id()
        if frame.backward_id is None or frame.backward_id[0] != pass_id:
            frame.backward_id = pass_id, self._next_call_id()
        return frame.backward_id[1]
