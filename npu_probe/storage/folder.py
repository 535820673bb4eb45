"""Claims the one folder in which a process writes."""

import itertools
import os
import re
import shutil
import tempfile
from pathlib import Path

import msgspec

from npu_probe.errors import DumpError, warn
from npu_probe.storage.format import FORMAT_NAME, FORMAT_VERSION, HEADER_FILE, INDEX_FILE, Header
from npu_probe.storage.lines import encode

FOLDER_PATTERN = re.compile(r"(rank|proc)(\d+)")
_OUR_FILES = (INDEX_FILE, "records", "tensors")


def process_folders(dump: Path) -> list[Path]:
    return sorted(path for path in dump.iterdir() if FOLDER_PATTERN.fullmatch(path.name) and path.is_dir())


def read_header(folder: Path) -> Header:
    path = folder / HEADER_FILE
    try:
        fields = msgspec.json.decode(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != FORMAT_NAME:
            raise DumpError(f"{path} was not written by npu_probe. Give the folder that was passed as dump_path.")
        if isinstance(fields.get("version"), int) and fields["version"] > FORMAT_VERSION:
            raise DumpError(
                f"{path} has format version {fields['version']}, newer than the version {FORMAT_VERSION} "
                "that this release reads. Upgrade npu_probe."
            )
        return msgspec.convert(fields, Header)
    except OSError as error:
        raise DumpError(f"Cannot read {path}: {error.strerror}. Copy the whole dump again.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DumpError(f"{path} is damaged or not ours ({error}). Copy the dump again, or record it anew.") from None


def claim_folder(dump: Path, header: Header, overwrite: bool) -> Path:
    """Create this process's folder, with its header. Nothing is replaced unless `overwrite` says so."""
    try:
        dump.mkdir(parents=True, exist_ok=True)
        if header.rank is None:
            folder = _claim_unranked(dump, header, overwrite)
        else:
            folder = dump / f"rank{header.rank}"
            if not overwrite:
                _refuse_other_runs(dump, header)
            if not _create(folder, header):
                _replace(folder, header, overwrite)
            if overwrite and header.rank == 0:
                _warn_of_higher_ranks(dump, header)
    except OSError as error:
        raise DumpError(f"Cannot create a dump in {dump}: {error.strerror}. Choose another dump_path.") from None
    return folder


def _claim_unranked(dump: Path, header: Header, overwrite: bool) -> Path:
    if not overwrite:
        _refuse_other_runs(dump, header)
    folders = (dump / f"proc{number}" for number in itertools.count())
    return next(folder for folder in folders if _create(folder, header) or (overwrite and _take_stale(folder, header)))


def _take_stale(folder: Path, header: Header) -> bool:
    """Replace the folder of an earlier run. Sibling processes race for it, and a lock folder picks one."""
    lock = folder / ".claimed"
    try:
        lock.mkdir()
    except FileExistsError:
        return False
    try:
        stale = read_header(folder).run_id != header.run_id
        if stale:
            _replace(folder, header, overwrite=True)
        return stale
    finally:
        lock.rmdir()


def _refuse_other_runs(dump: Path, header: Header) -> None:
    for folder in process_folders(dump):
        if (folder / HEADER_FILE).exists() and read_header(folder).run_id != header.run_id:
            raise _taken(folder)


def _warn_of_higher_ranks(dump: Path, header: Header) -> None:
    """No process of this run will replace them. Say so now, not when the finished dump is refused."""
    names = (folder.name for folder in process_folders(dump))
    if left := [name for name in names if name.startswith("rank") and int(name[4:]) >= header.world_size]:
        warn(
            f"{dump} still holds {', '.join(left)} of a larger run. Remove them, or the dump will not open as a whole."
        )


def _taken(folder: Path) -> DumpError:
    return DumpError(f"{folder} already holds a dump. Choose another dump_path, or set overwrite=True to replace it.")


def _create(folder: Path, header: Header) -> bool:
    """Make the folder appear with its header inside, so that a kill at any moment leaves a readable dump."""
    if (folder / HEADER_FILE).exists():  # asked first: the dump to be replaced may be what fills the disk
        return False
    staging = Path(tempfile.mkdtemp(prefix=".new-", dir=folder.parent))
    try:
        made = staging / "folder"  # mkdtemp's own mode is 0700, which would hide the dump from colleagues
        made.mkdir()
        (made / HEADER_FILE).write_bytes(msgspec.json.format(encode(header)) + b"\n")
        try:
            made.rename(folder)
        except OSError:
            if folder.exists():
                return False
            raise
        return True
    finally:
        shutil.rmtree(staging)


def _replace(folder: Path, header: Header, overwrite: bool) -> None:
    if not (folder / HEADER_FILE).exists():
        raise DumpError(f"{folder} holds files that are not a dump. Choose another dump_path.")
    if not overwrite:
        raise _taken(folder)
    read_header(folder)  # refuses another tool's files
    for path in (folder / name for name in _OUR_FILES):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    fresh = folder / f".{HEADER_FILE}"
    fresh.write_bytes(msgspec.json.format(encode(header)) + b"\n")
    os.replace(fresh, folder / HEADER_FILE)
