"""Reads and writes Chrome trace files."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from npu_probe.errors import ProbeError

Event = dict[str, Any]
Document = list[Event] | dict[str, Any]

_TRAILING_COMMA = re.compile(r",\s*(\]\s*\}?\s*)\Z")


class TraceError(ProbeError):
    """A trace cannot be read, aligned or written."""


def read(path: Path) -> tuple[Document, list[Event]]:
    """The whole document, and the list of events in it."""
    try:
        document = _parse(path.read_bytes())
    except OSError as error:
        raise TraceError(f"{error.strerror}. Give a file that NPUGraph.debug_dump wrote.") from error
    except (ValueError, RecursionError) as error:
        raise TraceError(f"It is not JSON, or it was cut short ({error}). Dump the graph again.") from error
    events = document.get("traceEvents") if isinstance(document, dict) else document
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise TraceError("It is not a trace. Give a JSON list of events, or an object that has one as `traceEvents`.")
    return document, events


def _parse(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # The runtime writes JSON by hand: a comma is left over if the last stream is empty.
        return json.loads(_TRAILING_COMMA.sub(r"\1", data.decode("utf-8-sig", "replace")), strict=False)


def output_path(path: Path, output: str | os.PathLike[str] | None) -> Path:
    target = Path(output) if output else path.parent / f"{path.name.removesuffix('.json')}.aligned.json"
    if os.path.exists(target):
        if not target.is_file():
            raise TraceError(f"The output {target} is not a regular file. Give a file's name.")
        if os.path.exists(path) and target.samefile(path):
            raise TraceError(f"The output {target} is the raw trace itself. Give another name.")
    return target


def write(document: Document, path: Path) -> None:
    """The file appears whole or not at all."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".npu_probe-{os.urandom(8).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(msgspec.json.encode(document))
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, UnicodeEncodeError) as error:
        raise TraceError(f"{path} cannot be written ({error}). Choose another output.") from error
