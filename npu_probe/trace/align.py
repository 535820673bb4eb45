"""`align_trace`."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from npu_probe.errors import warn
from npu_probe.trace import files
from npu_probe.trace.files import Event, TraceError
from npu_probe.trace.layout import Layout
from npu_probe.trace.tasks import GAP, TICKS, Task, is_time, read_streams

PathLike = str | os.PathLike[str]

_ARROW_CATEGORY = "event_record->wait"  # torch_npu's too, so its arrows are replaced like our own
_NAMES_SHOWN = 5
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
    if not (isinstance(merge_gap, int | float) and is_time(float(merge_gap)) and merge_gap >= 0):
        raise TraceError(f"`merge_gap` cannot be {merge_gap!r}. Give a finite number, 0 or more.")
    try:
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
    events += _arrows(pairs)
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


def _arrows(pairs: list[tuple[Task, Task]]) -> Iterator[Event]:
    """Viewers tie an arrow's end to the task around it, so both ends lie inside theirs. None points back in time."""
    for number, (record, wait) in enumerate(pairs, start=1):
        tail = (record.start + record.end) // 2
        head = (max(wait.start, tail) + wait.end) // 2
        for phase, task, time in (("s", record, tail), ("f", wait, head)):
            yield {
                "name": "dependency",
                "cat": _ARROW_CATEGORY,
                "ph": phase,
                "bp": "e",
                "id": number,
                "pid": task.event.get("pid"),
                "tid": task.event.get("tid"),
                "ts": time / TICKS,
            }


def _validate(streams: list[list[Task]], pairs: list[tuple[Task, Task]]) -> None:
    """Checks the numbers that will be written, not the ones that they were made from."""

    def require(task: Task, time: float, expected: float) -> None:
        if not math.isclose(time, expected, rel_tol=1e-12, abs_tol=1e-6):
            raise TraceError(f"{task} is misplaced: {time}, not {expected}. Please report this bug in npu_probe.")

    for tasks in streams:
        free = 0.0
        for task in tasks:
            require(task, task.event["ts"], free + task.extra_gap / TICKS)
            free = task.event["ts"] + task.event["dur"] + GAP / TICKS
    for record, wait in pairs:
        record_end = record.event["ts"] + record.event["dur"]
        if wait.event["ts"] < record_end and not math.isclose(wait.event["ts"], record_end, rel_tol=1e-12):
            require(wait, wait.event["ts"] + wait.event["dur"], record_end)
