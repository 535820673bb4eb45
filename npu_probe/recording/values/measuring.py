"""Measures tensors and queues their values for the writer."""

import itertools
from collections.abc import Callable
from typing import Protocol

import torch

from npu_probe.config import Config
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.values.memory import Geometry, Known, byte_range
from npu_probe.recording.values.readable import FREED
from npu_probe.short_path import share, with_shared_slots
from npu_probe.storage import format as fmt
from npu_probe.storage.format import ValueLine
from npu_probe.storage.writer import Unfinished
from npu_probe.summary import failures, native
from npu_probe.summary.layout import has_host_memory
from npu_probe.summary.measure import PendingSummary, Placement, summarize
from npu_probe.summary.model import Summary
from npu_probe.summary.transfer import Snapshot, snapshot

_REAL_DTYPE_NAMES = {
    d: str(d)[len("torch.") :] for d in vars(torch).values() if isinstance(d, torch.dtype) and not d.is_complex
}


def _placement(shard: fmt.Shard | None) -> Placement | None:
    return Placement(shard.global_shape, shard.offsets) if shard is not None and shard.kind == "box" else None


def why_unread(tensor: torch.Tensor, error: Exception) -> str:
    """The reason of a skipped value. A device's own failure is raised again."""
    failures.pass_on(error)
    cause = str(error).partition("\n")[0]
    return f"reading a {type(tensor).__name__} failed ({cause})"


class Sink(Protocol):
    """The writer, or the tape of a graph capture."""

    def put(self, item: ValueLine | Unfinished) -> None: ...

    def take_snapshot(self, size: int, make: Callable[[], Snapshot]) -> Snapshot: ...


class Notes(Protocol):
    """`Recorder.note`."""

    def __call__(self, message: str, lost: bool = False, aloud: bool = False) -> None: ...


@with_shared_slots
class Meter:
    __slots__ = ("_max_tensor_bytes", "_structure_only", "_writer", "next_id", "note", "saw_complex", "sketched")

    def __init__(self, config: Config, writer: Sink, note: Notes, next_id: Callable[[], int] | None = None) -> None:
        self._writer = writer
        self.note = note
        self.saw_complex = False
        self.sketched: set[int] = set()  # the ids of this step's values whose rows have sketches
        self.next_id: Callable[[], int] = next_id or itertools.count().__next__
        self._structure_only = config.task == "structure"
        self._max_tensor_bytes = config.max_tensor_bytes

    def describe(self, tensor: torch.Tensor, geometry: Geometry, role: str) -> Known:
        """A value that is not queued yet: pass it on to `unmeasured` or `measure`."""
        offset, shape, stride, dtype = geometry
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        name = _REAL_DTYPE_NAMES.get(dtype)
        if name is None:
            name, self.saw_complex = str(dtype).removeprefix("torch."), True
        return Known(ValueLine(self.next_id(), shape, name, device, stride, offset), role)

    def unmeasured(self, known: Known, status: str, reason: str | None = None, aloud: bool = False) -> Known:
        known.line.status, known.line.reason = status, reason
        if status == fmt.SKIPPED and not self._structure_only:
            self.note(f"Some values were not measured: {reason}.", aloud=aloud)
        self._writer.put(known.line)
        return known

    def measure(
        self, known: Known, tensor: torch.Tensor, choice: Choice, summary: Summary | PendingSummary | None = None
    ) -> Known:
        """Queue the value with its summary, which the caller may have already, and with its bytes if chosen."""
        line = known.line
        if self._structure_only:
            return self.unmeasured(known, fmt.SKIPPED, "the task is 'structure'")
        size = tensor.nbytes
        if size > self._max_tensor_bytes and known.role != "parameter" and not choice.any_size:
            return self.unmeasured(known, fmt.SKIPPED, "larger than max_tensor_bytes, and not named by `tensors`")
        try:
            summary = summary or self._summarize(tensor, line)
            copy = self._snapshot(tensor, size) if choice.save and not known.saved else None
        except BufferError:
            return self.unmeasured(known, fmt.SKIPPED, FREED)
        except Exception as error:
            return self.unmeasured(known, fmt.SKIPPED, why_unread(tensor, error), aloud=not tensor.is_cpu)
        known.measured = True
        known.saved = known.saved or copy is not None
        if isinstance(summary, Summary):
            line.summary = summary
            known.fingerprint = summary.fingerprint
            self._writer.put(line if copy is None else Unfinished(line, None, copy))
        else:
            self._writer.put(Unfinished(line, summary, copy))
        return known

    def put_beside(self, known: Known, shape: tuple[int, ...], numbers: Snapshot, is_logits: bool = False) -> None:
        """Queue float32 numbers that describe a value's rows."""
        line = ValueLine(self.next_id(), shape, "float32", known.line.device)
        line.rows_of, line.logits_of = (None, known.id) if is_logits else (known.id, None)
        self._writer.put(Unfinished(line, None, numbers))

    def fingerprint(self, tensor: torch.Tensor, geometry: Geometry) -> str | None:
        """Of any part of a CPU tensor's storage. None if that part is freed, or the answer would mean waiting."""
        if self._structure_only or not has_host_memory(tensor):
            return None
        storage = tensor.untyped_storage()
        try:
            found = native.fingerprint_memory(storage, *geometry)
        except BufferError:
            return None
        offset, shape, stride, dtype = geometry
        if found is None and dtype is tensor.dtype and byte_range(geometry)[1] <= storage.nbytes():
            with internals.unobserved():
                summary = summarize(tensor.detach().as_strided(shape, stride, offset))
            return summary.fingerprint if isinstance(summary, Summary) else None
        return found

    def _summarize(self, tensor: torch.Tensor, line: ValueLine) -> Summary | PendingSummary:
        placement = None if line.shard is None else _placement(line.shard)
        if placement is None and has_host_memory(tensor):
            summary = native.summarize_memory(tensor)
            if summary is not None:
                return summary
        with internals.unobserved():
            return summarize(tensor, placement)

    def _snapshot(self, tensor: torch.Tensor, size: int) -> Snapshot:
        if native.AVAILABLE and has_host_memory(tensor):  # the copy runs no operator
            return self._writer.take_snapshot(size, lambda: snapshot(tensor))
        with internals.unobserved():
            return self._writer.take_snapshot(size, lambda: snapshot(tensor))


share(dtypes={dtype: (kind, dtype.itemsize, _REAL_DTYPE_NAMES[dtype]) for dtype, kind in native.KINDS.items()})
