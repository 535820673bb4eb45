"""`load`: opens a dump in any format that we know."""

import os
import pkgutil
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from types import ModuleType

from npu_probe.errors import DumpError
from npu_probe.interop import formats
from npu_probe.storage import reader
from npu_probe.storage.folder import ATTEMPT_PATTERN, earlier_attempts
from npu_probe.storage.format import HEADER_FILE
from npu_probe.storage.reader import Run

_MOST_STRANGERS = 50_000  # a folder with this many other entries before the first that we know is no dump


def load(path: str | os.PathLike[str] | Run, attempt: int | None = None) -> Run:
    """Open a dump's folder, or that of one rank inside it. The format is told from the names of the files.

    Of a job that torchrun has restarted, this is the last attempt. `attempt=0` chooses the first, and so does the path
    `<dump>/attempt0`.
    """
    if isinstance(path, Run):
        return path if attempt is None else load(path.path, attempt)
    folder = Path(os.path.expanduser(path))
    if attempt is not None:
        return _load_attempt(folder, attempt)
    if not folder.exists() and (named := ATTEMPT_PATTERN.fullmatch(folder.name)) and _is_ours(folder.parent):
        return _load_attempt(folder.parent, int(named[1]))
    if not folder.is_dir() or _is_ours(folder):
        return reader.load(folder)
    found = _foreign_files(folder)
    if len(found) > 1:
        places = (f"{form.TITLE} in {_common_folder(matches)}" for form, matches in found.items())
        raise DumpError(f"{folder} holds dumps of several kinds: {'; '.join(places)}. Open one of them.")
    for form, matches in found.items():
        run: Run = form.open_dump(folder, matches)
        return run
    return reader.load(folder)  # it says what is missing


def _load_attempt(dump: Path, attempt: int) -> Run:
    earlier = earlier_attempts(dump)
    if attempt in earlier:
        return reader.load(earlier[attempt])
    last = load(dump)
    number = max(last.header(rank).attempt for rank in last.ranks)
    if attempt != number:
        raise DumpError(f"{dump} has no attempt {attempt!r}. Choose one of {[*earlier, number]}.")
    return last


def _is_ours(folder: Path) -> bool:
    ranks = (each for kind in ("rank", "proc") for each in folder.glob(f"{kind}[0-9]*"))
    return any(os.path.exists(each / HEADER_FILE) for each in (folder, *ranks))


def _foreign_files(folder: Path) -> dict[ModuleType, list[re.Match[str]]]:
    known = [import_module(f"{formats.__name__}.{each.name}") for each in pkgutil.iter_modules(formats.__path__)]
    found: dict[ModuleType, list[re.Match[str]]] = defaultdict(list)
    seen = 0
    for parent, _, names in os.walk(folder.resolve(), onerror=_refuse):
        for name in sorted(names):
            for form in known:
                if match := form.PATTERN.search(f"{Path(parent).as_posix()}/{name}"):
                    found[form].append(match)
        seen += 1 + len(names)
        if not found and seen > _MOST_STRANGERS:
            break
    return found


def _refuse(error: OSError) -> None:
    raise DumpError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")


def _common_folder(matches: list[re.Match[str]]) -> str:
    return os.path.commonpath([os.path.dirname(match.string) for match in matches])
