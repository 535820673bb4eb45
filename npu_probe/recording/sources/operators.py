"""Records operators, through a dispatch mode."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import msgspec
import torch

from npu_probe.recording.call_sites import Source
from npu_probe.recording.context import Call, Origin, ThreadState
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import distributed, internals
from npu_probe.recording.shims.python_kernels import PythonKernel
from npu_probe.recording.sources import indexed_writes
from npu_probe.recording.sources.checks import Checks, Inputs
from npu_probe.recording.sources.collectives import Collectives, Launch
from npu_probe.recording.sources.kernels import Kernels
from npu_probe.recording.sources.op_facts import OTHER_FORMULA_NODES, OpFacts, facts_of
from npu_probe.recording.sources.targeted.watches import Watches, Watching
from npu_probe.recording.values.arguments import Tensors, long_lists, split
from npu_probe.recording.values.edges import Edges
from npu_probe.recording.values.memory import Known, geometry_of
from npu_probe.recording.values.readable import has_storage
from npu_probe.short_path import accelerated, share, with_shared_slots
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine

_DETACH = "aten.detach.default"
share(is_planning_shards=distributed.is_planning_shards, is_arranging_buckets=distributed.is_arranging_buckets)


class OpenCall(msgspec.Struct, gc=False):
    call: Call | None  # None if it is not selected; its writes still count
    source: Source | None
    choice: Choice
    step: int
    written: Tensors
    storage_size: int  # before a resize
    launch: Launch | None  # if it is a collective
    to_check: Inputs | None
    watching: Watching | None = None
    stages: Sequence[Edges] = ()
    read_only: Sequence[tuple[int, torch.Tensor, str]] = ()  # of a custom operator: position, input and fingerprint


@with_shared_slots
class OperatorMode(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    __slots__ = ("_checks", "_collectives", "_has_met_shards", "_kernels", "_only_records", "_recorder", "_watches")

    def __init__(self, recorder: Recorder, watches: Watches) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder
        self._watches = watches
        self._has_met_shards = False
        self._collectives = Collectives(recorder.note)
        self._kernels = Kernels(recorder) if recorder.config.level == "L2" else None
        self._checks = Checks(recorder) if recorder.config.task == "check" else None
        self._only_records = recorder.sees_operators and self._kernels is None and self._checks is None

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
        return self._dispatch(func, types, args, kwargs)

    @accelerated
    def _dispatch(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        kwargs = kwargs or {}
        facts = facts_of(func)
        recorder = self._recorder
        if types and _unwraps_itself(types) and isinstance(func, internals.OpOverload):
            self._has_met_shards = True
            return NotImplemented  # the subclass goes first, and we see its local operators and collectives
        opened = catcher = None
        if recorder.live and not facts.ignored and not (self._has_met_shards and distributed.is_planning_shards()):
            try:
                opened = self._before(facts, args, kwargs)
            except Exception as error:
                self._report_fault(facts, False, error)
        try:
            if facts.is_functional and opened is not None and _is_on_host(args[0]):
                catcher = distributed.WorkCatcher()  # type: ignore[no-untyped-call]
                result = catcher.run(func, args, kwargs)
            elif self._kernels is not None and opened is not None and opened.call is not None:
                result = self._kernels.run(facts, args, kwargs)
            elif facts.python_kernel is not None:
                result = self._run_python_kernel(facts, facts.python_kernel, types, args, kwargs)
            elif facts.is_simple and opened is not None and _has_only_real_inputs(opened, recorder):
                result = facts.kernel(*args, **kwargs)  # the guards below take longer than most small operators
            else:
                result = internals.call_faithfully(facts.kernel, args, kwargs, facts.tracks_versions)
        except BaseException:
            if opened is not None and opened.call is not None:
                self._mark_raised(opened.call, opened.source, opened.step)
            raise
        if facts.waits:
            recorder.values.arrivals.waited_for(args[0])
        if opened is not None:
            try:
                work = None
                if opened.launch is not None:
                    work = distributed.work_in(result) if catcher is None else catcher.work
                    self._after_collective(facts, opened, opened.launch, result, work)
                elif recorder.sees_operators:
                    self._after(facts, opened, result, args, kwargs)
                for stage in opened.stages:
                    written = [tensor for _, tensor in opened.written]
                    made = [tensor for tensor in _tensors_in(result) if not any(tensor is each for each in written)]
                    stage.note_results(made, are_new=not facts.is_view, are_detached=facts.name == _DETACH)
                    stage.note_writes(written)
                if opened.watching is not None:
                    self._watches.after(opened.watching, _tensors_in(result), work)
            except Exception as error:
                self._report_fault(facts, True, error)
        return result

    def _run_python_kernel(
        self, facts: OpFacts, kernel: PythonKernel, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a custom operator, and record the operators inside it. Stages and watches see it as one call."""
        recorder = self._recorder
        if not kernel.is_next(types):
            if recorder.live and recorder.sees_operators and not any(map(internals.is_fake, _tensors_in(args))):
                recorder.note(f"Under a tensor subclass or a transform, operators inside {facts.name} have no records.")
            return internals.call_faithfully(facts.kernel, args, kwargs, facts.tracks_versions)
        thread = recorder.thread()
        around = thread.stages, thread.in_operator
        thread.stages, thread.in_operator = [], True
        try:
            return kernel.run_under(self, args, kwargs)
        finally:
            thread.stages, thread.in_operator = around

    def _report_fault(self, facts: OpFacts, has_run: bool, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise error
        self._recorder.fault(f"reading the {'results' if has_run else 'inputs'} of {facts.name}", error)

    def _mark_raised(self, call: Call, source: Source | None, step: int) -> None:
        call.flags += ("raised",)
        self._recorder.emit(call, source, step)

    def _before(self, facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall:
        recorder = self._recorder
        thread = recorder.thread()
        call, source, muted = self._locate(facts, thread)
        choice = recorder.selection.choose(call.module, call.op)
        wanted = choice.record and recorder.sees_operators and not muted and recorder.wants(call.phase, call.root)
        role = "gradient" if call.phase == "backward" else "activation"
        names = facts.argument_names or map(str, range(len(args)))
        written: Tensors = []
        arguments = (*zip(names, args, strict=False), *kwargs.items())
        values = recorder.values
        launch, overwritten, arrivals = None, facts.overwritten, values.arrivals
        if facts.collective is not None:
            launch = self._collectives.begin(facts, args, kwargs)
            call.collective, overwritten = launch.collective, launch.overwritten
            arguments = tuple(launch.arguments.items())
        read_only: list[tuple[int, torch.Tensor, str]] = []
        for name, argument in arguments:
            writes = name in facts.written
            may_be_in_flight = arrivals.flights and (writes or name not in facts.glanced)
            if not (wanted or writes or may_be_in_flight):
                continue
            tensors: Tensors = []
            split(argument, name, tensors, call.arguments)
            if may_be_in_flight:
                for _, tensor in tensors:
                    arrivals.before_use(tensor, by_collective=launch is not None)
            if writes:
                written += tensors
            if wanted:
                for path, tensor in tensors:
                    known = self._read_input(name in overwritten, name in facts.glanced, tensor, role, choice)
                    is_guarded = facts.is_custom and not (writes or name in overwritten or name in facts.glanced)
                    if is_guarded and (fingerprint := values.fingerprint_now(tensor, known)):
                        read_only.append((len(call.inputs), tensor, fingerprint))
                    call.inputs.append((path, known, known.role, writes))
        if written and call.phase != "backward" and _is_tracked_view(written[0][1]):
            thread.view_write = Origin(thread.frame, call.id, source, call.root)
        size = args[0].untyped_storage().nbytes() if facts.resizes else 0
        if wanted and facts.is_custom and (choice.save or self._checks is not None):
            call.uncut = long_lists(arguments)  # such as attention's length of each sequence
        to_check = self._checks.before(call, arguments) if self._checks is not None and wanted else None
        opened = OpenCall(call if wanted else None, source, choice, recorder.step, written, size, launch, to_check)
        opened.read_only = read_only
        if thread.stages:
            is_reshaped = facts.is_view and facts.name != _DETACH
            opened.stages, unread = thread.stages, overwritten | (frozenset() if is_reshaped else facts.glanced)
            read = _tensors_in([argument for name, argument in arguments if name not in unread])
            for stage in thread.stages:
                stage.note_reads(read)
        if self._watches.wanted and not thread.in_operator:
            opened.watching = self._watches.before(call, source, [tensor for _, tensor in written])
        return opened

    def _read_input(self, overwritten: bool, glanced: bool, tensor: torch.Tensor, role: str, choice: Choice) -> Known:
        values = self._recorder.values
        if overwritten:
            return values.destination(tensor, role)
        return values.glance(tensor, role, choice) if glanced else values.read_operand(tensor, role, choice)

    def _locate(self, facts: OpFacts, thread: ThreadState) -> tuple[Call, Source | None, bool]:
        """Begin a record: the phase, module and source line of the call, and whether it is muted."""
        recorder = self._recorder
        call: Call = CallLine(recorder.next_id(), "op", "forward", "", facts.name, flags=facts.flags)
        call.thread = thread.number
        frame, node = thread.frame, internals.current_node()
        if node is None or (frame is not None and frame.recomputed) or _is_recomputing(recorder):
            source = recorder.call_sites.caller()
            call.root = recorder.root
            if node is not None:
                call.flags += ("recomputed",)
                if frame is None or not frame.recomputed:
                    frame, _, _, call.root = recorder.origin_of(thread, node)
            elif frame is None and thread.in_optimizer:
                call.phase = "optimizer"
            elif frame is None and thread.backward_depth:  # a callback at the end of the pass, such as FSDP's
                call.phase = "backward"
            if frame is not None and (parent := frame if frame.id is not None else frame.nearest_recorded()):
                call.parent = parent.id
        else:
            frame, call.forward, source, call.root = recorder.origin_of(thread, node)
            call.phase, call.node, call.parent = "backward", node.name(), recorder.passes.record_id(frame)
            if call.node in OTHER_FORMULA_NODES:
                call.flags += ("intrusive",)
        if frame is not None:
            call.module, call.call, call.root = frame.path, frame.call, frame.root
            call.flags += frame.flags
        if internals.next_node_number() != thread.next_node:
            thread.claim_new_nodes(frame, call.id, source, call.root)
        if call.flags and "intrusive" in call.flags:
            what = call.node or call.op
            recorder.note(
                f"Under L1 and mix, torch computes {what} by another formula, which may change its last bits."
            )
        muted = thread.in_kernel or (frame is not None and frame.mutes)
        return call, source, muted or (thread.frame is None and distributed.is_arranging_buckets(_calling_frame()))

    def _after(
        self, facts: OpFacts, opened: OpenCall, result: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        values, call, choice = self._recorder.values, opened.call, opened.choice
        allocates = facts.allocates or (facts.resizes and result.untyped_storage().nbytes() > opened.storage_size)
        if facts.is_custom:
            values.doubt()
        if call is None:
            for _, tensor in opened.written:
                values.write_unrecorded(tensor, whole=not facts.writes_part)
            if allocates:
                values.allocate(result)
            return
        role = "gradient" if call.phase == "backward" else "activation"
        results: Tensors = []
        if type(result) is torch.Tensor:
            results = [("output", result)]
        elif result is not None:
            split(result, "output", results, call.returned)
        unfilled = facts.unfilled(facts.by_name(args, kwargs)) if facts.unfilled else ()
        for path, tensor in results[: facts.kept_results]:
            if opened.written and any(tensor is other for _, other in opened.written):
                continue
            is_undefined = facts.undefined_results and int(path.split(".")[1]) in facts.undefined_results
            if allocates or is_undefined or path in unfilled:
                known = values.uninitialised(tensor, role, call.id)
            elif facts.is_view and call.inputs:
                known = values.view(tensor, call.inputs[0][1], role, choice, call.id)
            else:
                known = values.produce(tensor, role, choice, call.id)
            call.outputs.append((path, known, known.role, False))
        write = values.write_part if facts.writes_part else values.produce
        for path, tensor in opened.written:
            if path in unfilled:
                known = values.uninitialised(tensor, role, call.id)
            else:
                known = write(tensor, role, choice, call.id)
            call.outputs.append((path, known, known.role, True))
        for _, known, _, _ in call.outputs if facts.makes_buffer else ():
            known.checked_at = None
        if opened.read_only:
            results += self._add_undeclared_writes(call, opened, role)
        if self._checks is not None and opened.to_check is not None:
            self._checks.after(call, opened.to_check, results + opened.written, opened.source)
        if facts.writes_part and opened.written and self._recorder.config.task != "structure":
            self._add_written_part(call, facts.writes_part, opened.written[0][1], facts.by_name(args, kwargs), choice)
        self._recorder.emit(call, opened.source, opened.step)

    def _add_undeclared_writes(self, call: Call, opened: OpenCall, role: str) -> Tensors:
        """Inputs whose bytes have changed become results. Returns them."""
        values, meter = self._recorder.values, self._recorder.values.meter
        declared = [tensor.untyped_storage() for _, tensor in opened.written if has_storage(tensor)]
        changed: Tensors = []
        for position, tensor, before in opened.read_only:
            is_alias = any(tensor.untyped_storage() is storage for storage in declared)
            if not is_alias and meter.fingerprint(tensor, geometry_of(tensor)) not in (before, None):
                path, known, known_role, _ = call.inputs[position]
                call.inputs[position] = (path, known, known_role, True)
                known = values.produce(tensor, role, opened.choice, call.id)
                call.outputs.append((path, known, known.role, True))
                changed.append((path, tensor))
        call.flags += (fmt.UNDECLARED,) * bool(changed)
        return changed

    def _add_written_part(
        self, call: Call, op: str, target: torch.Tensor, arguments: dict[str, Any], choice: Choice
    ) -> None:
        """Measure what an indexed write has written or, failing that, all of a small destination."""
        values, (_, whole, role, _) = self._recorder.values, call.outputs[-1]
        if whole.line.status != fmt.DEFERRED:
            return
        with internals.unobserved():
            part = indexed_writes.read_back(op, target, arguments)
        if part is not None:
            holds_leftovers = indexed_writes.accumulates(op, arguments) and values.is_partly_unwritten(target)
            known = values.read_apart(part, role, choice, call.id, fmt.UNVERIFIED if holds_leftovers else fmt.MEASURED)
            call.outputs.append((fmt.WRITTEN_PART, known, role, False))
        elif target.nbytes <= indexed_writes.SMALL_BYTES:
            values.read(target, role, choice)  # the reader merges it into the deferred result

    def _after_collective(self, facts: OpFacts, opened: OpenCall, launch: Launch, result: Any, work: Any) -> None:
        """The record goes out now, and its results follow when they have arrived."""
        values, call = self._recorder.values, opened.call
        results = list(opened.written)
        if facts.is_functional and not results and facts.collective != "isend":
            split(result, "output", results, {})
        flight = values.arrivals.launch([t for _, t in results if has_storage(t)], work, facts.is_functional)
        for path, tensor in results:
            if call is None or not launch.has_result:
                values.write_unrecorded(tensor, whole=True)
            else:
                role = "gradient" if call.phase == "backward" else "activation"
                known = values.receive(tensor, role, opened.choice, call.id, flight)
                call.outputs.append((path, known, known.role, bool(opened.written)))
        if not flight.spans or (launch.blocks and work is None):  # NCCL runs a blocking call on the caller's stream
            values.arrivals.land(flight)
        else:
            values.arrivals.listen(flight)
        if call is not None:
            self._recorder.emit(call, opened.source, opened.step)


def _calling_frame() -> FrameType | None:
    """The frame that has called the operator."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _tensors_in(nest: Any) -> list[torch.Tensor]:
    tensors: Tensors = []
    split(nest, "", tensors, {})
    return [tensor for _, tensor in tensors]


def _has_only_real_inputs(opened: OpenCall, recorder: Recorder) -> bool:
    return opened.call is not None and recorder.values.all_ordinary and not recorder.values.meter.saw_complex


def _unwraps_itself(types: tuple[type, ...]) -> bool:
    return any(issubclass(kind, (distributed.dtensor_class(), distributed.async_tensor_class())) for kind in types)


def _is_on_host(argument: Any) -> bool:
    first = argument[0] if isinstance(argument, list) and argument else argument
    return isinstance(first, torch.Tensor) and has_storage(first) and first.is_cpu


def _is_recomputing(recorder: Recorder) -> bool:
    """Inside backward, only checkpointing and `create_graph` turn gradients on."""
    return torch.is_grad_enabled() and (running := recorder.passes.current()) is not None and not running.create_graph


def _is_tracked_view(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and internals.view_base(tensor) is not None and tensor.requires_grad
