"""Claims the one folder in which a process writes, and sets earlier attempts of its job aside."""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from npu_probe.errors import DumpError, warn
from npu_probe.storage.format import FORMAT_NAME, FORMAT_VERSION, HEADER_FILE, INDEX_FILE, Header, attempt_name
from npu_probe.storage.lines import encode
from npu_probe.storage.locks import LOCK_FILE, FolderLock, is_in_use

FOLDER_PATTERN = re.compile(r"(rank|proc)(\d+)")
ATTEMPT_PATTERN = re.compile(r"attempt(\d{1,9})")
_OUR_FILES = (INDEX_FILE, "records", "tensors")
_MOST_HEADER_BYTES = 64 * 2**20  # it holds the configuration, with more white space
_MOST_RANKS = 2**20
_HEADER_POLLS, _POLL_SECONDS = 100, 0.02


class Claim(NamedTuple):
    folder: Path
    lock: FolderLock  # release it when the last byte is written


def process_folders(dump: Path) -> list[Path]:
    return sorted(path for path in dump.iterdir() if FOLDER_PATTERN.fullmatch(path.name) and path.is_dir())


def earlier_attempts(dump: Path) -> dict[int, Path]:
    matches = (ATTEMPT_PATTERN.fullmatch(path.name) for path in dump.glob("attempt*") if path.is_dir())
    return dict(sorted((int(match[1]), dump / match[0]) for match in matches if match))


def read_header(folder: Path) -> Header:
    path = folder / HEADER_FILE
    try:
        with path.open("rb") as file:
            text = file.read(min(os.fstat(file.fileno()).st_size, _MOST_HEADER_BYTES) + 1)  # `read` allocates it all
        if len(text) > _MOST_HEADER_BYTES:
            raise msgspec.DecodeError(f"it is larger than {_MOST_HEADER_BYTES >> 20} MiB")
        fields = msgspec.json.decode(text)
        if not isinstance(fields, dict) or fields.get("format") != FORMAT_NAME:
            raise DumpError(f"{path} was not written by npu_probe. Give the folder that was passed as dump_path.")
        if isinstance(fields.get("version"), int) and fields["version"] > FORMAT_VERSION:
            raise DumpError(
                f"{path} has format version {fields['version']}, newer than the version {FORMAT_VERSION} "
                "that this release reads. Upgrade npu_probe."
            )
        header = msgspec.convert(fields, Header)
        if not all(0 <= number <= _MOST_RANKS for number in (header.world_size, header.rank or 0)):
            raise msgspec.DecodeError(f"its rank and world size must lie between 0 and {_MOST_RANKS:,}")
        return header
    except OSError as error:
        raise DumpError(f"Cannot read {path}: {error.strerror}. Copy the whole dump again.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DumpError(f"{path} is damaged or not ours ({error}). Copy the dump again, or record it anew.") from None


def claim_folder(dump: Path, header: Header, overwrite: bool) -> Claim:
    """Create this process's folder, with its header.

    Nothing is replaced unless `overwrite` says so, and never a folder that a running process writes to.
    """
    try:
        dump.mkdir(parents=True, exist_ok=True)
        if overwrite:
            _remove_attempts_of_other_jobs(dump, header)
        if header.attempt:
            _set_earlier_attempts_aside(dump, header)
        _refuse_other_runs(dump, header, overwrite)
        if header.rank is None:
            folders = (dump / f"proc{number}" for number in itertools.count())
            claims = (_create(each, header) or (_take_stale(each, header) if overwrite else None) for each in folders)
            return next(claim for claim in claims if claim is not None)
        folder = dump / f"rank{header.rank}"
        claim = _create(folder, header) or _replace(folder, header, overwrite)
        if overwrite and header.rank == 0:
            _warn_of_higher_ranks(dump, header)
        return claim
    except OSError as error:
        raise DumpError(f"Cannot create a dump in {dump}: {error.strerror}. Choose another dump_path.") from None


def _headers(dump: Path, strict: bool = False) -> dict[Path, Header]:
    """Another rank may move a folder away at any moment. With `strict`, one that stays must have a valid header."""
    found = {}
    for folder in process_folders(dump):
        for tries_left in (1, 0):  # the second is for a folder that its rank has made anew in the meantime
            try:
                found[folder] = read_header(folder)
                break
            except DumpError:
                if strict and not tries_left and (folder / HEADER_FILE).exists():
                    raise
    return found


def _is_earlier_attempt(other: Header, header: Header) -> bool:
    return other.job_id == header.job_id != "" and other.attempt < header.attempt


def _set_earlier_attempts_aside(dump: Path, header: Header) -> None:
    """All ranks do it at once. None can move another's new folder, because its target is taken by then."""
    for folder, other in _headers(dump).items():
        # Each node counts its own restarts, so a lower number alone does not show that a folder is old.
        is_old = not other.is_same_run(header) or (header.rank is not None and other.rank == header.rank)
        if _is_earlier_attempt(other, header) and is_old and not is_in_use(folder):
            aside = dump / attempt_name(other.attempt)
            aside.mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # another rank was first
                folder.rename(aside / folder.name)


def _remove_attempts_of_other_jobs(dump: Path, header: Header) -> None:
    for aside in earlier_attempts(dump).values():
        with contextlib.suppress(OSError):  # another rank does the same, or the user keeps files of their own there
            stale = [folder for folder, other in _headers(aside).items() if not _is_earlier_attempt(other, header)]
            for folder in stale:
                with contextlib.suppress(OSError):
                    _remove(folder, (*_OUR_FILES, LOCK_FILE, HEADER_FILE))
                    folder.rmdir()
            if stale:
                aside.rmdir()


def _take_stale(folder: Path, header: Header) -> Claim | None:
    """Replace the folder of an earlier run. Sibling processes race for it, and a lock folder picks one."""
    lock = folder / ".claimed"
    try:
        lock.mkdir()
    except FileExistsError:
        return None
    try:
        return None if read_header(folder).is_same_run(header) else _replace(folder, header, overwrite=True)
    finally:
        lock.rmdir()


def _refuse_other_runs(dump: Path, header: Header, overwrite: bool) -> None:
    for folder, other in _headers(dump, strict=not overwrite).items():
        if not other.is_same_run(header):
            if not overwrite:
                raise _taken(folder)
            if is_in_use(folder) and not _becomes_ours(folder, header):
                raise _in_use(folder)


def _becomes_ours(folder: Path, header: Header) -> bool:
    """A rank of this run that replaces its folder takes the lock just before it writes its header."""
    for _ in range(_HEADER_POLLS):
        with contextlib.suppress(DumpError):
            if read_header(folder).is_same_run(header) or not is_in_use(folder):
                return True
        time.sleep(_POLL_SECONDS)
    return False


def _warn_of_higher_ranks(dump: Path, header: Header) -> None:
    """No process of this run will replace them. Say so now, not when the finished dump is refused."""
    names = (folder.name for folder in process_folders(dump))
    if left := [name for name in names if name.startswith("rank") and int(name[4:]) >= header.world_size]:
        warn(
            f"{dump} still holds {', '.join(left)} of a larger run. Remove them, or the dump will not open as a whole."
        )


def _taken(folder: Path) -> DumpError:
    return DumpError(f"{folder} already holds a dump. Choose another dump_path, or set overwrite=True to replace it.")


def _in_use(folder: Path) -> DumpError:
    return DumpError(f"A running capture still writes to {folder}. Choose another dump_path, or wait until it ends.")


def _header_text(header: Header) -> bytes:
    return msgspec.json.format(encode(header)) + b"\n"


def _create(folder: Path, header: Header) -> Claim | None:
    """Make the folder appear with its header inside, so that a kill at any moment leaves a readable dump."""
    if (folder / HEADER_FILE).exists():  # asked first: the dump to be replaced may be what fills the disk
        return None
    staging = Path(tempfile.mkdtemp(prefix=".new-", dir=folder.parent))
    try:
        made = staging / "folder"  # mkdtemp's own mode is 0700, which would hide the dump from colleagues
        made.mkdir()
        (made / HEADER_FILE).write_bytes(_header_text(header))
        lock = FolderLock(made)
        try:
            made.rename(folder)
        except OSError:
            lock.release()
            if folder.exists():
                return None
            raise
        return Claim(folder, lock)
    finally:
        shutil.rmtree(staging)


def _replace(folder: Path, header: Header, overwrite: bool) -> Claim:
    if not (folder / HEADER_FILE).exists():
        raise DumpError(f"{folder} holds files that are not a dump. Choose another dump_path.")
    if not overwrite:
        raise _taken(folder)
    read_header(folder)  # refuses another tool's files
    try:
        lock = FolderLock(folder)
    except BlockingIOError:
        raise _in_use(folder) from None
    try:
        _remove(folder, (INDEX_FILE, "records"))  # first, so that they are never read under the new header
        try:
            _write_header(folder, header)  # before the slow part: other ranks wait to see whose lock this is
        except OSError:
            _remove(folder, _OUR_FILES)  # the disk is full
            _write_header(folder, header)
        _remove(folder, _OUR_FILES)
    except OSError:
        lock.release()
        raise
    return Claim(folder, lock)


def _write_header(folder: Path, header: Header) -> None:
    fresh = folder / f".{HEADER_FILE}"
    fresh.write_bytes(_header_text(header))
    os.replace(fresh, folder / HEADER_FILE)


def _remove(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
