"""Finishes the dump when a process ends without running `atexit`."""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from npu_probe.patching import patch

_PATIENCE = 20  # seconds: a device may hang, and torchrun kills after 30
_MOST_DELAYS = 100
_DELAY = 0.01
_HOLD_LOCKS = {
    "npu_probe.storage.writer",
    *(
        f"npu_probe.recording.{name}"
        for name in ("recorder", "stepping", "sources.targeted.watches", "sources.compiled.ledger")
    ),
}

Finish = Callable[[str], None]  # takes the cause


def _finish_in_time(finish: Finish, cause: str) -> None:
    thread = threading.Thread(target=finish, args=(cause,), name="npu_probe finish", daemon=True)
    thread.start()
    thread.join(_PATIENCE)


def guard_exit(finish: Finish) -> Callable[[], None]:
    """Forked multiprocessing children end through `os._exit`. Returns the undo."""
    original, pid = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                _finish_in_time(finish, "os._exit")
        finally:
            original(status)

    return patch(os, "_exit", _exit)


class SigtermGuard:
    """Stands in for the default action only. The process still dies of the signal."""

    def __init__(self, finish: Finish) -> None:
        self._finish = finish
        self._delays = 0
        self._off_for_fork = False

    def install(self) -> None:
        _swap(signal.SIG_DFL, self)
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._after_fork)

    def _before_fork(self) -> None:
        """Python drops a handled signal that reaches a child just after the fork, so `terminate` would be lost."""
        self._off_for_fork |= _swap(self, signal.SIG_DFL)

    def _after_fork(self) -> None:
        if self._off_for_fork and _swap(signal.SIG_DFL, self):
            self._off_for_fork = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _is_handler(self):  # a later handler calls its predecessors, and decides by itself
            return
        may_hold_lock = _may_hold_lock(frame)
        if self._delays < _MOST_DELAYS and may_hold_lock:
            self._delays += 1
            threading.Timer(_DELAY, os.kill, (os.getpid(), number)).start()
            return
        signal.signal(number, signal.SIG_DFL)  # a second signal kills at once
        if may_hold_lock:  # as behind a full queue: the interrupted code has to go on, to release it
            threading.Thread(target=self._finish_and_die, args=(number,), name="npu_probe signal").start()
        else:
            self._finish_and_die(number)

    def _finish_and_die(self, number: int) -> None:
        try:
            _finish_in_time(self._finish, "SIGTERM")
        finally:
            os.kill(os.getpid(), number)


def _is_handler(candidate: object) -> bool:
    return signal.getsignal(signal.SIGTERM) is candidate


def _swap(expected: signal.Handlers | SigtermGuard, handler: signal.Handlers | SigtermGuard) -> bool:
    if threading.current_thread() is not threading.main_thread() or not _is_handler(expected):
        return False
    signal.signal(signal.SIGTERM, handler)
    return True


def _may_hold_lock(frame: FrameType | None) -> bool:
    """Whether the interrupted code may hold a lock that finishing the dump needs."""
    return any(each.f_globals.get("__name__") in _HOLD_LOCKS for each, _ in traceback.walk_stack(frame))
