"""The threads that a capture has met, and the dispatch mode on each of them."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable

from npu_probe.recording.context import ThreadState
from npu_probe.recording.shims import internals
from npu_probe.short_path import with_shared_slots


@with_shared_slots
class Threads:
    """Each thread has its own stack of dispatch modes, and only that thread can change it."""

    __slots__ = ("__weakref__", "_all_keep_mode", "_local", "_numbers", "_states", "are_several", "mode")

    def __init__(self, all_keep_mode: bool) -> None:
        """With `all_keep_mode`, every thread has the mode also between root calls, and not only the first."""
        self.mode: internals.TorchDispatchMode | None = None  # None while nothing needs to see operators
        self.are_several = False
        self._all_keep_mode = all_keep_mode
        self._local = threading.local()
        self._states: set[weakref.ref[ThreadState]] = set()  # a WeakSet cannot be copied while other threads add
        self._numbers = itertools.count()

    def current(self) -> ThreadState:
        try:
            state: ThreadState = self._local.state
        except AttributeError:
            state = self._local.state = ThreadState(next(self._numbers))
            state.keeps_mode = self._all_keep_mode
            if state.number:
                self.are_several = True
            self._states.add(weakref.ref(state, self._states.discard))
            self._local.mode_remover = _ModeRemover(self, state)
        return state

    def alive(self) -> list[ThreadState]:
        return [state for reference in self._states.copy() if (state := reference()) is not None]

    def others_are_mid_call(self) -> bool:
        """A call that `skip_inside` leaves out does not count."""
        own = self.current()
        return self.are_several and any(s.is_mid_call and not s.in_skipped_root for s in self.alive() if s is not own)

    def use_mode(self, mode: internals.TorchDispatchMode) -> None:
        """Each thread takes it up at its next `sync_mode`."""
        self.mode = mode

    def sync_mode(self, live: bool) -> None:
        """Have the dispatch mode on this thread only while it is needed: even an idle one costs time."""
        if self.mode is not None and internals.current_node() is None:  # backward restores the stack after each node
            thread = self.current()
            wanted = live and (thread.keeps_mode or thread.inside_root or thread.backward_depth > 0)
            # The stack alone would mislead: torch takes modes off it for a while, and then puts them back.
            if wanted != thread.has_mode and not thread.in_operator and internals.set_mode(self.mode, wanted):
                thread.has_mode = wanted

    def drop_mode(self, thread: ThreadState) -> None:
        """Take the mode off the calling thread, whose state is `thread`."""
        if self.mode is not None:
            internals.set_mode(self.mode, False)
            thread.has_mode = False


class _ModeRemover:
    """Takes the mode off a thread that ends. Left on, C++ frees it later, and aborts a process that is exiting."""

    def __init__(self, threads: Threads, state: ThreadState) -> None:
        self._threads = weakref.ref(threads)
        self._state = state
        self._ident = threading.get_ident()

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        threads = self._threads()
        if threads is not None and current() == self._ident and self._state.has_mode:
            threads.drop_mode(self._state)
