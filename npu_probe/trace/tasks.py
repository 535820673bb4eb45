"""Turns trace events into streams of tasks."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from operator import attrgetter
from typing import NamedTuple

from npu_probe.trace.files import Event, TraceError

TICKS = 10**9  # in one unit of the trace. Whole numbers keep a million sums exact
GAP = TICKS // 5
LARGEST_TIME = 1e18
_RESET_DURATION = 0.2
_MERGE_GAP = "Merge Gap"  # kept in `args`, so that aligning again leaves the seam as it is
_MOST_DIGITS = 5


class Role(Enum):
    WORK = "work"
    RECORD = "record"
    WAIT = "wait"
    RESET = "reset"


_CONTROLS = {
    "EVENT_RECORD": (Role.RECORD, "event"),
    "EVENT_WAIT": (Role.WAIT, "event"),
    "EXTERNAL_EVENT_WAIT": (Role.WAIT, "event"),
    "EVENT_RESET": (Role.RESET, "event"),
    "MEM_WRITE_VALUE": (Role.RECORD, "memory"),
    "MEM_WAIT_VALUE": (Role.WAIT, "memory"),
    "NOTIFY_RECORD": (Role.RECORD, "notify"),
    "NOTIFY_WAIT": (Role.WAIT, "notify"),
}
_CONTROL_NAME = re.compile(f"({'|'.join(_CONTROLS)})(?:_(.*))?", re.DOTALL)
_LOWER_CASE_WORD = re.compile("[a-z0-9]+")

StreamKey = tuple[object, object]  # pid and tid


class Handle(NamedTuple):
    pid: object
    family: str
    id: str


@dataclass(slots=True, eq=False)
class Task:
    event: Event
    order: float
    duration: int
    extra_gap: int
    role: Role
    handle: Handle | None
    stream: int = 0
    start: int = 0
    end: int = 0

    def __str__(self) -> str:
        return f"{self.event['name']} on {self.event.get('tid')}"


def is_task(event: Event) -> bool:
    return bool(event.get("ph", "X") == "X")


def is_time(value: object) -> bool:
    return (type(value) is float or type(value) is int) and -LARGEST_TIME < value < LARGEST_TIME


def without_hashes(name: str) -> str:
    parts = name.split("_")
    kept = [p for p in parts if not (_LOWER_CASE_WORD.fullmatch(p) and sum(map(str.isdigit, p)) > _MOST_DIGITS)]
    return "_".join(kept) or name


def _understand(name: str) -> tuple[str, Role, str, str | None]:
    """The name to show, the role, and the handle's family and id."""
    if match := _CONTROL_NAME.fullmatch(name):
        return name, *_CONTROLS[match[1]], match[2]
    shorter = without_hashes(name)
    return name if _CONTROL_NAME.fullmatch(shorter) else shorter, Role.WORK, "", None


def read_streams(events: list[Event], merge_gap: float) -> list[list[Task]]:
    """Also gives the events their final names and streams."""
    streams: defaultdict[StreamKey, list[Task]] = defaultdict(list)
    understand = functools.lru_cache(maxsize=4096)(_understand)
    for index, event in enumerate(events):
        if not is_task(event):
            continue
        name, pid, tid, args = event.get("name"), event.get("pid"), event.get("tid"), event.get("args")
        order, duration = event.get("ts", 0), event.setdefault("dur", 0)
        extra_gap = args.get(_MERGE_GAP, 0) if type(args) is dict else 0
        if type(name) is not str or isinstance(pid, list | dict) or isinstance(tid, list | dict):
            raise TraceError(f"Event {index} needs a `name`, and a `pid` and `tid` that are text or numbers.")
        if not (is_time(order) and is_time(duration) and is_time(extra_gap)) or duration < 0 or extra_gap < 0:
            raise TraceError(f"Event {index} ({name}) has ts {order!r} and dur {duration!r}. Both must be times.")
        event["name"], role, family, handle_id = understand(name)
        event["ph"] = "X"
        if role is Role.RESET:
            duration = event["dur"] = _RESET_DURATION
        handle = Handle(pid, family, handle_id) if handle_id else None
        streams[pid, tid].append(Task(event, order, round(duration * TICKS), round(extra_gap * TICKS), role, handle))
    for tasks in streams.values():
        tasks.sort(key=attrgetter("order"))
    merged = _merge(streams, merge_gap)
    for number, tasks in enumerate(merged):
        for task in tasks:
            task.stream = number
    return merged


def _activated(task: Task) -> object:
    args = task.event.get("args")
    if type(args) is dict and "Active Stream Id" in args:
        is_activation = "STREAM_ACTIVE" in (task.event["name"], args.get("Task Type"))
        return args["Active Stream Id"] if is_activation and type(args["Active Stream Id"]) in (int, str) else None
    return None


def _merge(streams: dict[StreamKey, list[Task]], merge_gap: float) -> list[list[Task]]:
    """Appends each stream to the one that activates it."""
    continuations: defaultdict[StreamKey, list[StreamKey]] = defaultdict(list)
    ancestor: dict[StreamKey, StreamKey] = {}

    def root_of(key: StreamKey) -> StreamKey:
        while key in ancestor:
            ancestor[key] = key = ancestor.get(ancestor[key], ancestor[key])  # halves the path
        return key

    for key, tasks in streams.items():
        for target in map(_activated, tasks):
            if target is None:
                continue
            named = (each for each in ((key[0], f"stream{target}"), (key[0], target)) if each in streams)
            continuation = next(named, None)
            if continuation is not None and continuation not in ancestor and continuation != root_of(key):
                ancestor[continuation] = key
                continuations[key].append(continuation)

    merged = []
    for root in dict.fromkeys(map(root_of, streams)):
        tasks, remaining = streams[root], continuations[root][::-1]
        while remaining:
            key = remaining.pop()
            _move(streams[key], tasks[0].event, merge_gap)
            tasks += streams[key]
            remaining += continuations[key][::-1]
        merged.append(tasks)
    return merged


def _move(tasks: list[Task], host: Event, merge_gap: float) -> None:
    host_args = host.get("args")
    for task in tasks:
        task.event["tid"] = host.get("tid")
        args = task.event.get("args")
        if type(args) is dict and type(host_args) is dict and "Stream Id" in args and "Stream Id" in host_args:
            args["Stream Id"] = host_args["Stream Id"]
    if merge_gap:
        first, args = tasks[0], tasks[0].event.get("args")
        first.extra_gap = round(merge_gap * TICKS)
        first.event["args"] = {**(args if type(args) is dict else {}), _MERGE_GAP: merge_gap}
