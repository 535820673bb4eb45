"""Replays the operators of a dump."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from npu_probe.checking import operators
from npu_probe.checking.calls import OperatorCall, Tensors, require_replayable
from npu_probe.checking.judging import judge
from npu_probe.checking.outcome import EXPECTED, Outcome, UncheckedError, first_line, stored_outcome
from npu_probe.errors import DumpError
from npu_probe.storage import format as fmt
from npu_probe.storage.geometry import extent
from npu_probe.storage.records import Record, Value

_BYTES_PER_ELEMENT = 32  # a float64 copy, a perturbed one, and their differences


@contextlib.contextmanager
def bounded_memory(size: int) -> Iterator[None]:
    """Have Linux refuse this process more than `size` further bytes: an argument can ask a kernel for any amount."""
    if sys.platform != "linux":
        yield
        return
    import resource

    torch.ones(2**20).sum()  # starts torch's threads, whose stacks would count
    used = int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = min(each for each in (used + size, *before) if each != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def replay_record(record: Record, flags: Mapping[str, Any], max_memory: int) -> Outcome | None:
    """The outcome of one call, or None if it computes nothing."""
    if record.kind != "op" or operators.computes_nothing(record.op):
        return None
    if record.outputs and all(each.device == "meta" for each in record.outputs):
        return None
    outcome = stored_outcome(record.flags)
    if outcome is None or (outcome.state == "unchecked" and any(each.content.saved for each in record.outputs)):
        outcome = _replay(record, flags, max_memory)
    is_empty = bool(record.outputs) and not any(each.content.size for each in record.outputs)
    return None if is_empty and outcome.state != "failed" else outcome


def _replay(record: Record, flags: Mapping[str, Any], max_memory: int) -> Outcome:
    try:
        require_replayable(record.op, record.flags, record.arguments, record.collective is not None)
        return judge(read_call(record, max_memory), flags)[0]
    except UncheckedError as error:
        return error.outcome
    except (DumpError, ValueError, RuntimeError, MemoryError) as error:
        return Outcome("unchecked", "damaged", f"its tensors cannot be read ({first_line(error)})")


def expected_results(record: Record, step: list[Record], call: OperatorCall) -> Tensors:
    """The reference's results. They come from the dump if it has them, because the reference may not be here."""
    for each in step:
        if each.op == EXPECTED and each.forward is record:
            return {value.path: _saved(value) for value in each.outputs}
    return judge(call, {})[1]


def read_call(record: Record, max_memory: int) -> OperatorCall:
    """The call with its saved tensors. The part that an indexed write wrote is the recorder's, and no result."""
    outputs = [each for each in record.outputs if each.status != fmt.UNINITIALISED and not _is_written_part(each)]
    if not outputs:
        raise UncheckedError("no_result", "it returns no tensor")
    shape_only = operators.reads_only_shape(record.op)
    blank = {each.path for each in record.inputs if shape_only or each.status == fmt.DESTINATION}
    for value in (*outputs, *(each for each in record.inputs if each.path not in blank)):
        if value.content.size and not value.content.saved:
            if value.status in (fmt.DEFERRED, fmt.UNINITIALISED):
                raise UncheckedError("not_read", "it uses a buffer that was not read in full")
            if value.status == fmt.SKIPPED and value.reason:
                raise UncheckedError("not_measured", f"a tensor was not read: {value.reason}")
            raise UncheckedError("not_saved", "its tensors were not saved")
    if sum(map(_elements, (*record.inputs, *outputs))) * _BYTES_PER_ELEMENT > max_memory:
        raise UncheckedError("too_large", "its replay needs more memory than it may have")
    inputs = {each.path: _blank(each) if each.path in blank else _saved(each) for each in record.inputs}
    strides = {each.path: each.stride for each in record.inputs}
    results = {each.path: _saved(each) for each in outputs}
    devices = [each.device for each in (*record.inputs, *outputs) if each.device != "cpu"]
    arguments = record.arguments | {path: fmt.decode_argument(each) for path, each in record.line.uncut.items()}
    return OperatorCall(record.op, inputs, arguments, strides, results, devices[0] if devices else "cpu")


def _is_written_part(value: Value) -> bool:
    return value.path == fmt.WRITTEN_PART and not value.written


def _elements(value: Value) -> int:
    """How many elements reading a value takes: a view is rebuilt from all of its base."""
    base = value.content.base
    if min(value.shape, default=0) < 0:
        raise DumpError(f"value {value.id} has a negative size")
    if base is None or value.content.line.tensor is not None:
        return value.content.size
    return max(value.content.size, extent(base.line.shape, base.line.stride) // 4)


def _blank(value: Value) -> torch.Tensor:
    dtype = vars(torch).get(value.dtype)
    if not isinstance(dtype, torch.dtype):
        raise DumpError(f"torch {torch.__version__} has no dtype {value.dtype!r}")
    return torch.zeros(value.shape, dtype=dtype)


def _saved(value: Value) -> torch.Tensor:
    tensor = value.tensor()
    return _blank(value) if tensor is None else tensor
