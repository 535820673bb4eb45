"""Tells whether a running process is writing to a folder.

The system releases a POSIX record lock when its process ends, however it ends, and a forked child does not inherit it.
Such locks never conflict within one process, and closing any descriptor of the file drops them, so our own are listed.
Where the file system has no locks, no folder counts as in use.
"""

import contextlib
import errno
import os
from pathlib import Path

LOCK_FILE = ".lock"
_HELD_BY_ANOTHER = (errno.EACCES, errno.EAGAIN)
_held: dict["FolderLock", tuple[int, os.stat_result]] = {}  # with the process, because a fork copies this


class FolderLock:
    """Raises BlockingIOError if the folder is in use. The lock follows the folder when that is renamed."""

    def __init__(self, folder: Path) -> None:
        self._open = contextlib.ExitStack()
        if _is_held_here(folder):
            raise BlockingIOError
        with contextlib.ExitStack() as opened:
            try:
                directory = os.open(folder, os.O_RDONLY)
                opened.callback(os.close, directory)
                descriptor = os.open(LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=directory)
            except OSError:  # as on a full disk, where the dump that is to be replaced may be what fills it
                return
            opened.callback(os.close, descriptor)
            if _conflicts(descriptor, os.F_TLOCK):
                raise BlockingIOError
            opened.callback(os.unlink, LOCK_FILE, dir_fd=directory)
            _held[self] = os.getpid(), os.fstat(descriptor)
            self._open = opened.pop_all()

    def release(self) -> None:
        with contextlib.suppress(OSError):  # the folder is gone
            self._open.close()
        _held.pop(self, None)


def is_in_use(folder: Path) -> bool:
    if _is_held_here(folder):
        return True
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            return _conflicts(file.fileno(), os.F_TEST)
    except OSError:
        return False


def _is_held_here(folder: Path) -> bool:
    try:
        status = (folder / LOCK_FILE).stat()
    except OSError:
        return False
    return any(pid == os.getpid() and os.path.samestat(status, own) for pid, own in list(_held.values()))


def _conflicts(descriptor: int, command: int) -> bool:
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:
        return error.errno in _HELD_BY_ANOTHER
    return False
