"""Module records for compiled code, where no hook runs and a call may span several graphs."""

import functools
import weakref

from torch import nn

from npu_probe.errors import warn
from npu_probe.recording.context import Call, Compiled, Frame, ThreadState
from npu_probe.recording.naming import class_name, innermost, join
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import compiler, internals
from npu_probe.recording.sources.compiled.callers import Callers
from npu_probe.recording.stepping import Stepper
from npu_probe.recording.values.arguments import is_setting, to_json
from npu_probe.storage.format import GRAPH, CallLine

FLAGS = ("compiled", GRAPH)


class Opened:
    """A module call. `call` is its forward record, if that is ours to write and is wanted."""

    def __init__(self, frame: Frame, module: nn.Module | None, op: str = "") -> None:
        self.frame = frame
        self.module = weakref.ref(innermost(module)) if module is not None else lambda: None
        self.op = op  # empty if the eager source records this call
        self.call: Call | None = None
        self.outer: Opened | None = None


class Ledger:
    """One for each recorder."""

    def __init__(self, recorder: Recorder, stepper: Stepper) -> None:
        self.recorder = recorder
        self._stepper = stepper
        self._open: dict[ThreadState, list[Opened]] = {}  # calls on its stack when its last graph ran, outermost first
        self._in_backward: dict[int, dict[Opened, None]] = {}  # by pass
        self._named_in_step: dict[str, int] = {}
        self._has_warned = False
        recorder.before_step_ends(self.close_idle_calls)

    def enter(self, callers: Callers, function: str) -> Opened | None:
        """Count a root call if this graph begins one, and return the innermost module call around the graph."""
        thread = self.recorder.thread()
        thread.note_compiled(Compiled.TAPPED)
        still_open = [marks.get(self) for _, marks in callers.modules]
        self.close_calls(keep=sum(each in still_open for each in self._open.get(thread, ())))
        outer = None if thread.frame is None else Opened(thread.frame, thread.frame.module)
        modules = callers.modules
        if outer is not None:  # the eager source has seen the calls up to this one
            seen = [
                n for n, (module, _) in enumerate(modules) if module is outer.module() or self._is_at(module, outer)
            ]
            modules = modules[seen[-1] + 1 :] if seen else []
        may_be_root = not thread.inside_root and internals.current_node() is None
        if may_be_root and not modules and self not in callers.entry:
            callers.entry[self] = 0
            self._stepper.before_root_call(f"{function}()")
        for module, marks in modules:
            if self not in marks:
                if outer is None and may_be_root:
                    self._begin_root(module, callers)
                marks[self] = self.open_call(module, outer)
                self._open.setdefault(thread, []).append(marks[self])
            outer = marks[self]
        return outer

    def enter_unseen(self, callers: Callers, function: str) -> None:
        """The same for a graph without taps. With no module call around it, not even its results are recorded."""
        recorder = self.recorder
        if recorder.skips():
            return
        if recorder.thread().inside_root or internals.current_node() is not None:
            recorder.thread().note_compiled(Compiled.WITH_MODULES)
            return
        if callers.modules and recorder.names.find(callers.modules[0][0], None) is None:
            return  # not one of the capture's models
        if self not in callers.entry:
            callers.entry[self] = 0
            self._stepper.before_root_call(f"{function}()")
        if recorder.live and not self._has_warned:
            self._has_warned = True
            message = (
                f"The compiled function {function!r} runs a model, whose modules and fused operators have no records, "
                "so the dump is incomplete. Compile the model instead, or use backend='npu_probe' with no dump_path."
            )
            recorder.note(message, lost=True)
            warn(message)

    def _is_at(self, module: nn.Module, opened: Opened) -> bool:
        named = self.recorder.names.find(module, opened.module())
        return named is not None and named.path == opened.frame.path

    def _begin_root(self, module: nn.Module, callers: Callers) -> None:
        if self in callers.entry:
            self.count_inlined_root(callers)
        else:
            named = self.recorder.names.find(module, None)
            self._stepper.before_root_call(named.path if named else class_name(module))

    def count_inlined_root(self, callers: Callers) -> None:
        """A call of a compiled function stays in one step, but the models that it calls are numbered as ever."""
        if callers.entry.get(self):
            self.recorder.count_root_calls()
        callers.entry[self] = 1

    def open_call(self, module: nn.Module, outer: Opened | None) -> Opened:
        recorder, thread = self.recorder, self.recorder.thread()
        named = recorder.names.find(module, outer.module() if outer else None)
        named = named or recorder.names.single_out(module, f"({class_name(module)})")
        caller, thread.frame = thread.frame, outer.frame if outer else None
        frame = recorder.open_frame(thread, named.path, recomputed=internals.current_node() is not None)
        thread.frame, frame.flags = caller, internals.autocast_flags()
        opened = Opened(frame, module, named.op)
        opened.outer = outer
        if recorder.live and outer is None and self._named_in_step.get(named.path) != recorder.step:
            self._named_in_step[named.path] = recorder.step
            for tensor, role, name in recorder.names.constants(module):
                recorder.values.name_constant(tensor, role, name)
        chosen = recorder.selection.choose(named.path, named.op).record and not frame.mutes
        if recorder.live and chosen and recorder.config.level in ("mix", "L0"):
            frame.id = recorder.next_id()
            if recorder.wants("forward", frame.root):
                opened.call = self._begin_record(module, frame, frame.id, named.op)
        return opened

    def _begin_record(self, module: nn.Module, frame: Frame, id: int, op: str) -> Call:
        recorder = self.recorder
        flags = FLAGS + frame.flags + ("recomputed",) * frame.recomputed
        call: Call = CallLine(id, "module", "forward", frame.path, op, call=frame.call, root=frame.root, flags=flags)
        parent = frame.outer and frame.outer.nearest_recorded()
        call.parent, call.thread = parent.id if parent else None, recorder.thread().number
        choice = recorder.selection.choose(frame.path, op)
        for role, tensors in zip(("parameter", "buffer"), internals.own_tensors(module), strict=True):
            for name, tensor in tensors.items():
                if tensor is not None:
                    recorder.values.name_constant(tensor, role, join(frame.path, name))
                    call.inputs.append((name, recorder.values.read(tensor, role, choice), role, False))
        call.arguments = {
            name: to_json(item) for name, item in vars(module).items() if name[0] != "_" and is_setting(item)
        }
        return call

    def close_call(self, opened: Opened) -> None:
        call, opened.call = opened.call, None
        if call is not None:
            opened.frame.add_writes(call)
            self.recorder.emit(call, opened.frame.source, opened.frame.step)

    def close_calls(self, keep: int = 0) -> None:
        """Those of this thread, but for the outermost `keep`."""
        with self.recorder.lock:
            calls = self._open.get(self.recorder.thread(), [])
            while len(calls) > keep:
                self.close_call(calls.pop())

    def close_idle_calls(self) -> None:
        """Nothing tells us when a call returns. Only one whose graph another thread is running must stay open."""
        with self.recorder.lock:
            own = self.recorder.thread()
            for thread in [each for each in self._open.copy() if each is own or not each.graph_depth]:
                for opened in reversed(self._open.pop(thread)):
                    self.close_call(opened)

    def note_backward(self, calls: list[Opened]) -> None:
        """These calls get their backward records when the pass ends, for only then are the `.grad`s whole."""
        pass_id = self.recorder.passes.current_id()
        if pass_id not in self._in_backward:
            compiler.after_backward_pass(functools.partial(self._end_backward, pass_id))
        noted = self._in_backward.setdefault(pass_id, {})
        for opened in calls:
            each: Opened | None = opened
            while each is not None and each not in noted:
                noted[each] = None
                each = each.outer

    @internals.hide_from_dynamo(callees_too=True)
    def _end_backward(self, pass_id: int) -> None:
        recorder, calls = self.recorder, self._in_backward.pop(pass_id)
        ours = sorted((each for each in calls if each.op and each.frame.id is not None), key=_id, reverse=True)
        first_of_root = {each.frame.path: each for each in ours if each.frame.outer is None}
        with recorder.guarded("reading the gradients of a compiled module"):
            for opened in ours:
                if recorder.wants("backward", opened.frame.root):
                    self._emit_backward(opened, with_gradients=first_of_root.get(opened.frame.path) is opened)
        recorder.passes.end_unseen()

    def _emit_backward(self, opened: Opened, with_gradients: bool) -> None:
        recorder, frame, module = self.recorder, opened.frame, opened.module()
        call: Call = CallLine(recorder.passes.record_id(frame) or 0, "module", "backward", frame.path, opened.op)
        call.call, call.root, call.flags = frame.call, frame.root, FLAGS
        call.parent, call.forward = recorder.passes.record_id(frame.outer), frame.id
        choice = recorder.selection.choose(frame.path, opened.op)
        for tensor, role, name in recorder.names.constants(module) if with_gradients and module is not None else ():
            if role == "parameter" and tensor.is_leaf and tensor.grad is not None:
                known = recorder.values.read(tensor.grad, "gradient", choice.for_parameters(), call.id)
                call.outputs.append((f"{name}.grad", known, "gradient", True))
        recorder.emit(call, frame.source, recorder.step)


def _id(opened: Opened) -> int:
    return opened.frame.id or 0
