"""Turns trace events into streams of tasks."""

import re
from collections import defaultdict
from operator import attrgetter

import msgspec

from npu_probe.trace.files import Event, TraceError

TICKS = 10**9  # in one unit of the trace. Whole numbers keep a million sums exact
GAP = TICKS // 5
LARGEST_TIME = 1e18
_RESET_DURATION = 0.2
_MERGE_GAP = "Merge Gap"  # kept in `args`, so that aligning again leaves the seam as it is
_TARGET = "Active Stream Id"
_MOST_DIGITS = 5


WORK, RECORD, WAIT, RESET = range(4)  # a task's role. Not an Enum, whose members are slow to look up
_CONTROLS = {
    "EVENT_RECORD": (RECORD, "event"),
    "EVENT_WAIT": (WAIT, "event"),
    "EXTERNAL_EVENT_WAIT": (WAIT, "event"),
    "EVENT_RESET": (RESET, "event"),
    "MEM_WRITE_VALUE": (RECORD, "memory"),
    "MEM_WAIT_VALUE": (WAIT, "memory"),
    "NOTIFY_RECORD": (RECORD, "notify"),
    "NOTIFY_WAIT": (WAIT, "notify"),
}
_CONTROL_NAME = re.compile(f"({'|'.join(_CONTROLS)})(?:_(.*))?", re.DOTALL)
_LOWER_CASE_WORD = re.compile("[a-z0-9]+")

StreamKey = tuple[object, object]  # pid and tid


class Handle(msgspec.Struct, frozen=True, gc=False):
    pid: object
    family: str
    id: str


class Task(msgspec.Struct, eq=False, gc=False):
    event: Event
    order: float
    duration: int
    extra_gap: int = 0
    role: int = WORK
    handle: Handle | None = None
    stream: int = 0
    start: int = 0
    end: int = 0

    def __str__(self) -> str:
        return f"{self.event['name']} on {self.event.get('tid')}"


def _without_hashes(name: str) -> str:
    parts = name.split("_")
    kept = [p for p in parts if not (_LOWER_CASE_WORD.fullmatch(p) and sum(map(str.isdigit, p)) > _MOST_DIGITS)]
    shorter = "_".join(kept)
    return shorter if shorter and not _CONTROL_NAME.fullmatch(shorter) else name


def read_streams(events: list[Event], merge_gap: float) -> list[list[Task]]:
    """Also gives the events their final names and streams."""
    streams: defaultdict[StreamKey, list[Task]] = defaultdict(list)
    activations: list[Task] = []
    kernels: dict[str, str] = {}  # few names, met many times
    for index, event in enumerate(events):
        if event.setdefault("ph", "X") != "X":
            continue
        try:
            name, pid, args = event["name"], event.get("pid"), event.get("args")
            order, duration = event.get("ts", 0), event.setdefault("dur", 0)
            if not (-LARGEST_TIME < order < LARGEST_TIME and 0 <= duration < LARGEST_TIME):
                raise ValueError
            task = Task(event, order, round(duration * TICKS))
            if name in kernels:
                event["name"] = kernels[name]
            elif control := _CONTROL_NAME.fullmatch(name):
                task.role, family = _CONTROLS[control[1]]
                task.handle = Handle(pid, family, control[2]) if control[2] else None
                if task.role == RESET:
                    event["dur"], task.duration = _RESET_DURATION, round(_RESET_DURATION * TICKS)
            else:
                event["name"] = kernels[name] = _without_hashes(name)
            if type(args) is dict:
                if _MERGE_GAP in args:
                    task.extra_gap = round(abs(args[_MERGE_GAP]) * TICKS)
                if _TARGET in args and "STREAM_ACTIVE" in (event["name"], args.get("Task Type")):
                    activations.append(task)
            streams[pid, event.get("tid")].append(task)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise TraceError(
                f"Event {index} is not a task: {str(event)[:200]}. A task has a `name`, plain values as `pid` and "
                "`tid`, a finite `ts`, and a `dur` of 0 or more."
            ) from None
    for tasks in streams.values():
        tasks.sort(key=attrgetter("order"))
    merged = _merge(streams, activations, merge_gap)
    for number, tasks in enumerate(merged):
        for task in tasks:
            task.stream = number
    return merged


def _merge(streams: dict[StreamKey, list[Task]], activations: list[Task], merge_gap: float) -> list[list[Task]]:
    """Appends each stream to the one that activates it."""
    continuations: defaultdict[StreamKey, list[StreamKey]] = defaultdict(list)
    ancestor: dict[StreamKey, StreamKey] = {}

    def root_of(key: StreamKey) -> StreamKey:
        while key in ancestor:
            ancestor[key] = key = ancestor.get(ancestor[key], ancestor[key])  # halves the path
        return key

    for task in activations:
        key, target = (task.event.get("pid"), task.event.get("tid")), task.event["args"][_TARGET]
        continuation = key[0], target if type(key[1]) is type(target) is int else f"stream{target}"
        if continuation in streams and continuation not in ancestor and continuation != root_of(key):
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
