"""`align_trace`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from npu_probe.collector import collector_paused
from npu_probe.errors import warn
from npu_probe.trace import files
from npu_probe.trace.files import Event, TraceError
from npu_probe.trace.layout import Layout
from npu_probe.trace.tasks import GAP, LARGEST_TIME, TICKS, Task, read_streams

PathLike = str | os.PathLike[str]

_ARROW_CATEGORY = "event_record->wait"  # torch_npu's too, so its arrows are replaced like our own
_NAMES_SHOWN = 5
_TOLERANCE = 1e-6
_RELATIVE_TOLERANCE = 1e-14
_UNMATCHED = "Unmatched"


@dataclass(frozen=True)
class Alignment:
    output: Path
    tasks: int
    streams: int
    arrows: int
    warnings: list[str]


def align_trace(path: PathLike, output: PathLike | None = None, merge_gap: float = 0.0) -> Path:
    """Lay out a trace from `NPUGraph.debug_dump` so that each wait ends with its record. Returns the new file.

    `output` defaults to `<name>.aligned.json`, and the raw file is left alone. `merge_gap` is extra room where a
    stream continues another. Waits that have no record are reported in a ProbeWarning.
    """
    alignment = align_file(path, output, merge_gap)
    for message in alignment.warnings:
        warn(f"{os.fspath(path)}: {message}")
    return alignment.output


def align_file(path: PathLike, output: PathLike | None, merge_gap: float) -> Alignment:
    if not (isinstance(merge_gap, int | float) and 0 <= merge_gap < LARGEST_TIME):
        raise TraceError(f"`merge_gap` cannot be {merge_gap!r}. Give a finite number, 0 or more.")
    try:
        with collector_paused():
            return _align(Path(path), files.output_path(Path(path), output), float(merge_gap))
    except TraceError as error:
        raise TraceError(f"Cannot align {os.fspath(path)}. {error}") from error.__cause__


def _align(path: Path, output: Path, merge_gap: float) -> Alignment:
    document, events = files.read(path)
    events[:] = [event for event in events if event.get("cat") != _ARROW_CATEGORY]
    streams = read_streams(events, merge_gap)
    layout = Layout(streams)
    for tasks in streams:
        for task in tasks:
            task.event["ts"] = task.start / TICKS
            if task.end - task.start != task.duration:
                task.event["dur"] = (task.end - task.start) / TICKS
    pairs = [(record, wait) for wait, record in layout.record_of.items() if record is not None]
    _validate(streams, pairs)
    events += _arrows(streams, pairs)
    unmatched = [wait for wait, record in layout.record_of.items() if record is None]
    for wait in unmatched:
        args = wait.event.get("args")
        wait.event["args"] = {**(args if isinstance(args, dict) else {}), _UNMATCHED: True}
    files.write(document, output)

    warnings = []
    if unmatched:
        warnings.append(f"{len(unmatched)} unmatched wait(s), with no record in this trace: {_names(unmatched)}.")
    if guessed := layout.guessed():
        warnings.append(
            f"{len(guessed)} reused handle(s) could be paired in more than one way, and were paired in order of "
            f"time: {_names(guessed)}."
        )
    return Alignment(output, sum(map(len, streams)), len(streams), len(pairs), warnings)


def _names(tasks: list[Task]) -> str:
    more = f" and {len(tasks) - _NAMES_SHOWN} more" if len(tasks) > _NAMES_SHOWN else ""
    return ", ".join(map(str, tasks[:_NAMES_SHOWN])) + more


def _arrows(streams: list[list[Task]], pairs: list[tuple[Task, Task]]) -> Iterator[Event]:
    """Viewers tie an arrow's end to the task around it, so both ends lie inside theirs. None points back in time."""
    for number, (record, wait) in enumerate(pairs, start=1):
        time = (record.start + record.end) // 2
        pid = record.event.get("pid")
        tail = {"name": "dependency", "cat": _ARROW_CATEGORY, "ph": "s", "id": number, "pid": pid}
        tail["tid"], tail["ts"] = record.event.get("tid"), time / TICKS
        head = tail.copy()
        head["ph"], head["tid"], head["ts"] = "f", wait.event.get("tid"), (max(wait.start, time) + wait.end) / 2 / TICKS
        # Perfetto turns an arrow round if its target began first. Without "bp", the target is the task after the wait.
        if wait.start >= record.start or wait is streams[wait.stream][-1]:
            head["bp"] = "e"
        yield tail
        yield head


def _validate(streams: list[list[Task]], pairs: list[tuple[Task, Task]]) -> None:
    """Checks the numbers that will be written, not the ones that they were made from."""
    gap = GAP / TICKS
    latest = max((tasks[-1].end for tasks in streams), default=0) / TICKS
    tolerance = _TOLERANCE + latest * _RELATIVE_TOLERANCE
    for tasks in streams:
        free = 0.0
        for task in tasks:
            start = task.event["ts"]
            if abs(start - free - task.extra_gap / TICKS) > tolerance:
                raise TraceError(f"{task} starts at {start}, not {free}. Please report this bug in npu_probe.")
            free = start + task.event["dur"] + gap
    for record, wait in pairs:
        lead = record.event["ts"] + record.event["dur"] - wait.event["ts"]
        if lead > tolerance and abs(lead - wait.event["dur"]) > tolerance:
            raise TraceError(f"{wait} does not end with {record}. Please report this bug in npu_probe.")
