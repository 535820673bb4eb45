"""Measures the buffers and inputs that a compiled graph has changed in place, once it has run.

A tap sees the value that a graph means to write. The kernel that writes it back can still be wrong.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from npu_probe.recording.context import Call, Frame
from npu_probe.recording.naming import class_name
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.compiled.ledger import FLAGS, Opened
from npu_probe.recording.sources.compiled.outline import Outline
from npu_probe.recording.values.memory import Known
from npu_probe.storage.format import REGION, CallLine


class _Argument(NamedTuple):
    tensor: torch.Tensor
    path: str
    before: Known
    version: int | None  # None for an inference tensor that the graph writes: those have no version counter


class Writes:
    """Make it just before the graph runs. `read` has the values of the graph's arguments, by stamp."""

    def __init__(
        self, recorder: Recorder, outline: Outline, arguments: Sequence[Any], read: Mapping[int, Known]
    ) -> None:
        self._recorder = recorder
        facts = zip(arguments, outline.arguments, outline.argument_paths, outline.writes_argument, strict=False)
        self._arguments = [
            _Argument(
                tensor, path, read[stamp], None if writes and tensor.is_inference() else internals.version(tensor)
            )
            for tensor, stamp, path, writes in facts
            if stamp is not None and stamp in read
        ]

    def measure(self, calls: Sequence[Opened | None], results: Any) -> Call | None:
        """Leaves each write with the module that owns the buffer, or else with the root. `calls` are the outline's.

        Where no module has a record, as at L1, it returns a record of their own, for the caller to emit.
        """
        recorder = self._recorder
        changed = [each for each in self._arguments if each.version != internals.version(each.tensor)]
        if not changed or results is None or not recorder.wants("forward", recorder.root):
            return None
        candidates = [each for each in _latest_first(calls) if each.frame.id is not None]
        by_tensor = {id(each.tensor): each for each in changed}
        for opened in candidates:
            module = opened.module()
            buffers = {} if module is None else internals.own_tensors(module)[1]
            if module is not None and any(id(tensor) in by_tensor for tensor in buffers.values()):
                for name, tensor in buffers.items():  # all, as in eager code: batch norm bumps only one version
                    by_tensor.pop(id(tensor), None)
                    if tensor is not None:
                        self._leave(opened.frame, class_name(module), name, tensor, None)
        returned = {id(each) for each in (results if isinstance(results, list | tuple) else [results])}
        rest = [each for key, each in by_tensor.items() if key not in returned]
        if rest and (root := _root_of(calls)) is not None:
            for each in rest:
                self._leave(root, "", recorder.values.name_of(each.tensor) or each.path, each.tensor, each.before)
            return None
        return self._record(rest) if rest else None

    def _leave(self, frame: Frame, op: str, path: str, tensor: torch.Tensor, before: Known | None) -> None:
        choice = self._recorder.selection.choose(frame.path, op)
        after = self._recorder.values.read(tensor, "activation", choice, frame.id, doubt=True)
        frame.writes = frame.writes or {}
        frame.writes[path] = frame.writes.get(path, (before,))[0], after

    def _record(self, changed: list[_Argument]) -> Call | None:
        recorder = self._recorder
        choice = recorder.selection.choose("", REGION)
        if not choice.record or recorder.config.level not in ("mix", "L1"):
            return None
        call: Call = CallLine(recorder.next_id(), "op", "forward", "", REGION, root=recorder.root, flags=FLAGS)
        call.thread = recorder.thread().number
        for tensor, path, before, _ in changed:
            after = recorder.values.read(tensor, "activation", choice, call.id, doubt=True)
            call.inputs.append((before.line.name or path, before, before.role, True))
            call.outputs.append((before.line.name or path, after, after.role, True))
        return call


def _latest_first(calls: Sequence[Opened | None]) -> Iterator[Opened]:
    """The module calls in the graph, and then those around it."""
    yield from (each for each in reversed(calls[1:]) if each is not None)
    around = calls[0]
    while around is not None:
        yield around
        around = around.outer


def _root_of(calls: Sequence[Opened | None]) -> Frame | None:
    """The outermost call that has a record, around the graph's last module call."""
    last = next(_latest_first(calls), None)
    root, frame = None, None if last is None else last.frame
    while frame is not None:
        root, frame = frame if frame.id is not None and frame.path == frame.module_path else root, frame.outer
    return root
