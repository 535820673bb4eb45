"""Traces in the runtime's format, and torch_npu's aligner."""

import importlib.util
import json

from tests.vendor import unpacked

_DURATIONS = {"NOP": 0.5, "EVENT_RECORD": 4.5, "EVENT_WAIT": 14.5}


def stream(number, *tasks, pid="7 aclGraph"):
    """A task is a name, or the number of a stream to activate."""
    events, time = [], 0
    for index, task in enumerate(tasks):
        args = {"Model Id": 1, "Stream Id": number, "Task Id": index}
        if isinstance(task, int):
            task, args["Active Stream Id"] = "STREAM_ACTIVE", task
        duration = _DURATIONS.get(task.rstrip("_0123456789"), 9.5)
        events.append(
            {"name": task, "pid": pid, "tid": f"stream{number}", "ts": time, "dur": duration, "ph": "X", "args": args}
        )
        time += duration + 0.5
    return events


def trace(*streams):
    return [event for number, tasks in enumerate(streams) for event in stream(number, *tasks)]


def fork_and_join(rounds, branches=3, kernels=6):
    """In each round the main stream forks to every branch, works, and joins them."""
    main, sides = [], [[] for _ in range(branches)]
    kernel = "Cast_b2717900ea7de2d41ea9c63d23aa269b_high_performance_210000000"
    for turn in range(rounds):
        forks = [20000000000000 + 16 * (turn * branches + branch) for branch in range(branches)]
        main += [f"EVENT_RECORD_{fork}" for fork in forks] + [kernel] * kernels
        main += [f"EVENT_WAIT_{fork + 8}" for fork in forks]
        for branch, (side, fork) in enumerate(zip(sides, forks, strict=True)):
            side += [f"EVENT_WAIT_{fork}", *[kernel] * (kernels + branch + 1), f"EVENT_RECORD_{fork + 8}"]
    return trace(main, *sides)


def tasks_in(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def vendor_aligner():
    path = unpacked("torch_npu==2.13.0") / "torch_npu/npu/_npugraph_utils.py"
    spec = importlib.util.spec_from_file_location("vendor_aligner", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.align_trace_json
