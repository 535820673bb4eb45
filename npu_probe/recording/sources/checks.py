"""Carries out `task="check"`: judges each operator as it runs, and saves the tensors of those that fail."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import torch

from npu_probe.checking import calls, operators
from npu_probe.checking.judging import judge
from npu_probe.checking.outcome import EXPECTED, Outcome, UncheckedError, first_line
from npu_probe.errors import warn
from npu_probe.recording.call_sites import Source
from npu_probe.recording.context import Call
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors, split
from npu_probe.recording.values.memory import Known
from npu_probe.recording.values.readable import make_readable
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Port
from npu_probe.summary import failures
from npu_probe.summary.streams import is_capturing

_SAVE = Choice(record=True, save=True, any_size=True)


class Inputs(NamedTuple):
    """Copied before the call, which may write to them."""

    tensors: calls.Tensors
    strides: dict[str, tuple[int, ...]]
    device: str


class Checks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        header = (recorder.writer.folder / fmt.HEADER_FILE).read_bytes()
        self._flags = msgspec.json.decode(header, type=fmt.Header).flags  # those that `replay` would go by
        self._reported: set[str] = set()

    def before(self, call: Call, arguments: Iterable[tuple[str, Any]]) -> Inputs | None:
        """None if the call will not be judged. Its flags then say why, unless it computes nothing."""
        if operators.computes_nothing(call.op):
            return None
        tensors: Tensors = []
        for name, argument in arguments:
            split(argument, name, tensors, {})
        try:
            calls.require_replayable(call.op, call.flags, call.arguments, call.collective is not None)
            copies = self._copy(call.inputs, dict(tensors), operators.reads_only_shape(call.op))
        except UncheckedError as error:
            call.flags += (error.outcome.as_flag(),)
            return None
        strides = {path: tuple(known.line.stride) for path, known, _, _ in call.inputs}
        devices = (known.line.device for _, known, _, _ in call.inputs if known.line.device != "cpu")
        return Inputs(copies, strides, next(devices, "cpu"))

    def after(self, call: Call, inputs: Inputs, results: Tensors, source: Source | None) -> None:
        """Call it before the record is emitted."""
        ports = [port for port in call.outputs if port[1].line.status != fmt.UNINITIALISED]
        try:
            if not ports:
                raise UncheckedError("no_result", "it returns no tensor")
            outputs = self._copy(ports, dict(results), shape_only=False)
        except UncheckedError as error:
            call.flags += (error.outcome.as_flag(),)
            return
        arguments = {path: fmt.decode_argument(value) for path, value in (call.arguments | call.uncut).items()}
        with internals.unobserved():
            recorded = calls.OperatorCall(call.op, inputs.tensors, arguments, inputs.strides, outputs, inputs.device)
            outcome, expected = judge(recorded, self._flags)
        call.flags += (outcome.as_flag(),)
        if outcome.state == "failed":
            call.inputs, call.outputs = self._save(call.inputs, inputs.tensors), self._save(call.outputs, outputs)
            self._save_expected(call, expected)
        if outcome.state == "failed" or outcome.cause == "bad_reference":
            self._report(call, outcome, source)

    def _copy(self, ports: list[Port[Known]], tensors: dict[str, torch.Tensor], shape_only: bool) -> calls.Tensors:
        copies = {}
        try:
            with internals.unobserved():
                for path, known, role, _ in ports:
                    if known.line.status == fmt.SKIPPED:
                        raise UncheckedError("not_read", f"a tensor was not read: {known.line.reason}")
                    tensor = self._readable(tensors[path], role)
                    if shape_only or known.line.status == fmt.DESTINATION:
                        copies[path] = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
                    else:
                        copies[path] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        except (RuntimeError, MemoryError) as error:
            failures.pass_on(error)
            raise UncheckedError("not_read", f"a tensor could not be copied ({first_line(error)})") from None
        return copies

    def _readable(self, tensor: torch.Tensor, role: str) -> torch.Tensor:
        readable = make_readable(tensor)
        if readable.tensor is None or readable.reason is not None:
            raise UncheckedError("not_read", f"a tensor was not read: {readable.reason}")
        if is_capturing(readable.tensor.device):
            raise UncheckedError("not_read", "it was captured into a device graph, and did not run")
        if readable.tensor.nbytes > self._recorder.config.max_tensor_bytes and role != "parameter":
            raise UncheckedError("too_large", "a tensor is larger than max_tensor_bytes")
        return readable.tensor

    def _save(self, ports: list[Port[Known]], copies: calls.Tensors) -> list[Port[Known]]:
        """Each value is recorded again with its bytes, and the reader merges the two."""
        meter, saved = self._recorder.values.meter, []
        for path, known, role, written in ports:
            line = known.line
            if path in copies and line.status != fmt.DESTINATION:
                copy = copies[path]
                known = meter.describe(copy, (line.offset, line.shape, line.stride, copy.dtype), role)
                again = known.line
                again.device, again.name, again.producer = line.device, line.name, line.producer
                again.previous, again.base = line.id, line.base
                meter.measure(known, copy, _SAVE)
            saved.append((path, known, role, written))
        return saved

    def _save_expected(self, call: Call, expected: calls.Tensors) -> None:
        meter = self._recorder.values.meter
        record: Call = CallLine(self._recorder.next_id(), "value", call.phase, call.module, EXPECTED, forward=call.id)
        record.parent, record.call, record.root, record.thread = call.parent, call.call, call.root, call.thread
        for path, tensor in expected.items():
            known = meter.describe(tensor, (0, tensor.shape, tensor.stride(), tensor.dtype), "activation")
            record.outputs.append((path, meter.measure(known, tensor, _SAVE), "activation", False))
        self._recorder.writer.put(record)  # not `emit`: it is no part of the run, so `on_nonfinite` must not see it

    def _report(self, call: Call, outcome: Outcome, source: Source | None) -> None:
        if call.op in self._reported:
            return
        self._reported.add(call.op)
        where = f" at {source.line.file}:{source.line.line}" if source else ""
        verdict = "is wrong" if outcome.state == "failed" else "was not checked"
        warn(
            f"{call.op} in {call.module or 'the top level'}{where} {verdict}: {outcome.detail}. "
            f"Run `npu-probe replay` on {self._recorder.config.dump_path} for the report."
        )
