"""Records stages: `with` blocks of eager code, and the described parts of a fused kernel."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from npu_probe.recording.context import Call, Frame
from npu_probe.recording.naming import join
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.targeted.description import Description, Logical
from npu_probe.recording.values.arguments import Tensors, split
from npu_probe.recording.values.edges import Edges
from npu_probe.recording.values.memory import Known, geometry_of
from npu_probe.recording.values.readable import has_storage
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Port

_IN_FULL = Choice(record=True, save=True, any_size=False)


def _port(path: str, known: Known) -> Port[Known]:
    return path, known, known.role, False


class Stages:
    def __init__(self, recorder: Recorder, mode: internals.TorchDispatchMode) -> None:
        self.mode = mode
        self.on_results: Callable[[Frame, Tensors], None] | None = None  # called once a block has been recorded
        self._recorder = recorder

    def _begin(self, name: str, op: str, *flags: str) -> tuple[Frame, Call] | None:
        """Its path leaves out the stages around it, so that a kernel's stage pairs with an eager one anywhere."""
        recorder, node = self._recorder, internals.current_node()
        thread = recorder.thread()
        outer, phase = thread.frame, "optimizer" if thread.frame is None and thread.in_optimizer else "forward"
        if node is not None and not (outer and outer.recomputed) and not torch.is_grad_enabled():
            outer, phase = outer if outer and outer.path != outer.module_path else None, "backward"
            outer = outer or recorder.origin_of(thread, node).frame
        if not recorder.wants(phase, outer.root if outer else recorder.root):
            return None
        module_path, recomputed = outer.module_path if outer else "", node is not None and phase != "backward"
        caller, thread.frame = thread.frame, outer
        frame = recorder.open_frame(thread, join(module_path, f"({name})"), recomputed)
        thread.frame, frame.module_path, frame.module = caller, module_path, caller.module if caller else None
        frame.id, frame.source, frame.flags = (
            recorder.next_id(),
            recorder.call_sites.caller(),
            internals.autocast_flags(),
        )
        call: Call = CallLine(frame.id, "module", phase, frame.path, op, call=frame.call, root=frame.root)
        call.flags, call.thread = (*flags, *frame.flags, *["recomputed"] * recomputed), thread.number
        call.arguments["name"] = name
        parent = frame.outer and frame.outer.nearest_recorded()
        call.parent = parent.id if parent else None
        if phase == "backward" and parent and parent.path == parent.module_path:
            call.parent = recorder.passes.record_id(parent)
        return frame, call

    @contextlib.contextmanager
    def _inside(self, frame: Frame, call: Call) -> Iterator[None]:
        thread = self._recorder.thread()
        caller, thread.frame = thread.frame, frame
        try:
            yield
        except BaseException:
            call.flags += ("raised",)
            self._recorder.emit(call, frame.source, frame.step)
            raise
        finally:
            thread.frame, frame.module = caller, None

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        recorder = self._recorder
        if (begun := self._begin(name, "Stage", fmt.STAGE)) is None:
            yield
            return
        (frame, call), thread = begun, recorder.thread()
        role = "gradient" if call.phase == "backward" else "activation"
        edges = Edges(recorder.values.memories, lambda tensor: recorder.values.read(tensor, role, _IN_FULL))
        with self._inside(frame, call):
            thread.stages.append(edges)
            is_ours = internals.set_mode(self.mode, True)  # at L0 and `debug`, it is there only for the stage
            try:
                yield
            finally:
                thread.stages.remove(edges)
                call.inputs = [_port(f"input.{number}", known) for number, known in enumerate(edges.inputs.values())]
                if is_ours:
                    internals.set_mode(self.mode, False)
                    recorder.sync_mode()
        with recorder.guarded(f"reading the results of stage {name!r}"):
            results = edges.outputs() if recorder.live else []
            for path, tensor in results:
                call.outputs.append(_port(path, recorder.values.read(tensor, role, _IN_FULL, call.id, doubt=True)))
            recorder.emit(call, frame.source, frame.step)
            if self.on_results is not None and call.phase == "forward" and not frame.recomputed:
                self.on_results(frame, [(path, tensor) for path, tensor in results if edges.has_filled(tensor)])

    @contextlib.contextmanager
    def kernel(self, name: str, description: Description) -> Iterator[None]:
        recorder = self._recorder
        if (begun := self._begin(name, "Kernel", fmt.KERNEL)) is None:
            yield
            return
        (frame, call), thread = begun, recorder.thread()
        launch = _Launch(recorder, description, call)
        with recorder.guarded(f"reading the inputs of kernel {name!r}"):
            launch.before()
        with self._inside(frame, call):
            was_in_kernel, thread.in_kernel = thread.in_kernel, True
            try:
                yield
            finally:
                thread.in_kernel = was_in_kernel
            stages = [self._begin(each.name, each.op, fmt.STAGE, fmt.KERNEL) for each in description.stages]
        with recorder.guarded(f"reading the results of kernel {name!r}"):
            calls = [each[1] for each in stages if each is not None]
            if calls:
                launch.after(calls)
            for each in (*calls, call):
                recorder.emit(each, frame.source, frame.step)


class _Launch:
    """Reads each logical tensor once."""

    def __init__(self, recorder: Recorder, description: Description, call: Call) -> None:
        self._values, self._meter, self._description, self._call = (
            recorder.values,
            recorder.values.meter,
            description,
            call,
        )
        self._role = "gradient" if call.phase == "backward" else "activation"
        self._known: dict[Logical, Known] = {}
        self._boundary: Tensors = []

    def before(self) -> None:
        description, call = self._description, self._call
        call.arguments["tensors"] = [each.as_json() for each in description.tensors]
        for each in description.tensors:
            if each.producer is None:
                self._known[each] = self._values.read(description.args[each.position], self._role, _IN_FULL, doubt=True)
                call.inputs.append(_port(each.name, self._known[each]))
        tensors: Tensors = []
        for position in description.unused:
            split(description.args[position], f"{fmt.BOUNDARY}{position}", tensors, call.arguments)
        self._boundary = [(path, tensor) for path, tensor in tensors if has_storage(tensor)]
        call.inputs += [_port(path, self._unverified(tensor)) for path, tensor in self._boundary]

    def after(self, stage_calls: list[Call]) -> None:
        description, call = self._description, self._call
        for stage, own in zip(description.stages, stage_calls, strict=True):
            for each in stage.outputs.values():
                self._known[each] = self._result(each, own.id)
            own.inputs = [_port(name, self._known[each]) for name, each in stage.inputs.items()]
            own.outputs = [_port(name, self._known[each]) for name, each in stage.outputs.items()]
        call.outputs = [_port(each.name, self._known[each]) for each in description.tensors if each.role == "output"]
        before = {path: known.fingerprint for path, known, _, _ in call.inputs}

        def may_have_changed(path: str, tensor: torch.Tensor) -> bool:
            return before[path] is None or before[path] != self._meter.fingerprint(tensor, geometry_of(tensor))

        call.outputs += [_port(path, self._unverified(t)) for path, t in self._boundary if may_have_changed(path, t)]
        for each in description.tensors:
            tensor = description.args[each.position]
            if each.role == "input" and each.overwritten_by is None and may_have_changed(each.name, tensor):
                again = self._values.read_apart(tensor, self._role, _IN_FULL._replace(save=False))
                call.outputs.append(_port(fmt.AFTER_LAUNCH + each.name, again))

    def _result(self, result: Logical, producer: int) -> Known:
        tensor = self._description.args[result.position]
        if result.overwritten_by is None:
            return self._values.produce(tensor, self._role, _IN_FULL, producer)
        known = self._meter.describe(tensor, geometry_of(tensor), self._role)
        known.line.producer = producer
        return self._meter.unmeasured(known, fmt.SKIPPED, f"stage {result.overwritten_by!r} overwrote {result.name!r}")

    def _unverified(self, tensor: torch.Tensor) -> Known:
        """An argument that no stage uses may be scratch space."""
        known = self._meter.describe(tensor, geometry_of(tensor), self._role)
        known.line.status = fmt.UNVERIFIED
        return self._meter.measure(known, tensor, _IN_FULL)
