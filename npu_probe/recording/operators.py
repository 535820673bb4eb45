"""Records operators, through a dispatch mode."""

from typing import Any, NamedTuple

import torch

from npu_probe.errors import NonFiniteError
from npu_probe.recording import torch_internals as internals
from npu_probe.recording.arguments import Tensors, split
from npu_probe.recording.context import Origin, ThreadState
from npu_probe.recording.memory import Known
from npu_probe.recording.op_facts import OTHER_FORMULA_NODES, OpFacts, facts_of
from npu_probe.recording.recorder import Call, Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.sources import Source
from npu_probe.storage.format import CallLine


class OpenCall(NamedTuple):
    call: Call | None  # None if it is not selected; its writes still count
    source: Source | None
    choice: Choice
    step: int
    written: Tensors
    storage_size: int  # before a resize


class OperatorMode(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled code would run eagerly, and stay so after the capture

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way imports Dynamo and costs time on every call

    @internals.hide_from_dynamo(callees_too=True)
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        facts = facts_of(func)
        recorder = self._recorder
        opened = None
        if recorder.live and not facts.ignored:
            try:
                opened = self._before(facts, args, kwargs)
            except Exception as error:
                recorder.fault(f"reading the inputs of {facts.name}", error)
        try:
            result = internals.call_faithfully(func, args, kwargs, facts.tracks_versions)
        except Exception:
            if opened is not None and opened.call is not None:
                opened.call.flags += ("raised",)
                recorder.emit(opened.call, opened.source, opened.step)
            raise
        if opened is not None:
            try:
                self._after(facts, opened, result)
            except NonFiniteError:
                raise
            except Exception as error:
                recorder.fault(f"reading the results of {facts.name}", error)
        return result

    def _before(self, facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall:
        recorder = self._recorder
        thread = recorder.thread()
        call, source, muted = self._locate(facts, thread)
        choice = recorder.selection.choose(call.module, call.op)
        wanted = choice.record and not muted and recorder.wants(call.phase, call.root)
        role = "gradient" if call.phase == "backward" else "activation"
        names = facts.argument_names or map(str, range(len(args)))
        written: Tensors = []
        for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
            writes = name in facts.written
            if not (wanted or writes):
                continue
            tensors: Tensors = []
            split(argument, name, tensors, call.arguments)
            if writes:
                written += tensors
            if wanted:
                for path, tensor in tensors:
                    known = self._read_input(facts, name, tensor, role, choice)
                    call.inputs.append((path, known, known.role, writes))
        if written and call.phase != "backward" and _is_tracked_view(written[0][1]):
            thread.view_write = Origin(thread.frame, call.id, source, call.root)
        size = args[0].untyped_storage().nbytes() if facts.resizes else 0
        return OpenCall(call if wanted else None, source, choice, recorder.step, written, size)

    def _read_input(self, facts: OpFacts, name: str, tensor: torch.Tensor, role: str, choice: Choice) -> Known:
        values = self._recorder.values
        if name in facts.overwritten:
            return values.destination(tensor, role)
        return values.glance(tensor, role, choice) if name in facts.glanced else values.read(tensor, role, choice)

    def _locate(self, facts: OpFacts, thread: ThreadState) -> tuple[Call, Source | None, bool]:
        """Begin a record: the phase, module and source line of the call, and whether its module is muted."""
        recorder = self._recorder
        call: Call = CallLine(recorder.next_id(), "op", "forward", "", facts.name, flags=facts.flags)
        call.thread = thread.number
        frame, node = thread.frame, internals.current_node()
        if node is None or (frame is not None and frame.recomputed) or _is_recomputing(recorder):
            source = recorder.sources.caller()
            call.root = recorder.root
            if node is not None:
                call.flags += ("recomputed",)
                if frame is None or not frame.recomputed:
                    frame, _, _, call.root = recorder.origin_of(thread, node)
            elif frame is None and thread.in_optimizer:
                call.phase = "optimizer"
            if frame is not None and (parent := frame.nearest_recorded()) is not None:
                call.parent = parent.id
        else:
            frame, call.forward, source, call.root = recorder.origin_of(thread, node)
            call.phase, call.node, call.parent = "backward", node.name(), recorder.backward_id(frame)
            if call.node in OTHER_FORMULA_NODES:
                call.flags += ("intrusive",)
        if frame is not None:
            call.module, call.call, call.root = frame.path, frame.call, frame.root
            call.flags += frame.flags
        if thread.has_new_nodes():
            thread.claim_new_nodes(Origin(frame, call.id, source, call.root))
        if "intrusive" in call.flags:
            what = call.node or call.op
            recorder.note(
                f"Under L1 and mix, torch computes {what} by another formula, which may change its last bits."
            )
        return call, source, frame is not None and frame.mutes

    def _after(self, facts: OpFacts, opened: OpenCall, result: Any) -> None:
        values, call, choice = self._recorder.values, opened.call, opened.choice
        allocates = facts.allocates or (facts.resizes and result.untyped_storage().nbytes() > opened.storage_size)
        if call is None:
            for _, tensor in opened.written:
                values.write_unrecorded(tensor, whole=not facts.writes_part)
            if allocates:
                values.allocate(result)
            return
        role = "gradient" if call.phase == "backward" else "activation"
        results: Tensors = []
        if result is not None:
            split(result, "output", results, call.returned)
        for path, tensor in results:
            if opened.written and any(tensor is other for _, other in opened.written):
                continue
            if allocates or (facts.undefined_results and int(path.split(".")[1]) in facts.undefined_results):
                known = values.uninitialised(tensor, role, call.id)
            elif facts.is_view and call.inputs:
                known = values.view(tensor, call.inputs[0][1], role, choice, call.id)
            else:
                known = values.produce(tensor, role, choice, call.id)
            call.outputs.append((path, known, known.role, False))
        write = values.write_part if facts.writes_part else values.produce
        for path, tensor in opened.written:
            known = write(tensor, role, choice, call.id)
            call.outputs.append((path, known, known.role, True))
        self._recorder.emit(call, opened.source, opened.step)


def _is_recomputing(recorder: Recorder) -> bool:
    """Inside backward, only checkpointing and `create_graph` turn gradients on."""
    return torch.is_grad_enabled() and bool(recorder.backward_callers) and not recorder.backward_callers[-1][1]


def _is_tracked_view(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and internals.view_base(tensor) is not None and tensor.requires_grad
