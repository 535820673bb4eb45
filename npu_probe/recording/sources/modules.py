"""Records module calls, by wrapping `nn.Module.__call__`.

Global hooks would miss keyword inputs and whatever the user's own hooks change. Hooks on each module would
switch off fused fast paths, and follow the model into copies and pickles.
"""

import threading
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import nn

from npu_probe.recording.context import Call, Frame, ThreadState
from npu_probe.recording.naming import Named, class_name, innermost, positional_names
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import replace_module_call
from npu_probe.recording.sources.compiled.unseen import UnseenCode
from npu_probe.recording.sources.gradients import GradientEdges, Gradients
from npu_probe.recording.sources.targeted.watches import Watches
from npu_probe.recording.stepping import Stepper
from npu_probe.recording.values.arguments import Tensors, add_settings, split_arguments, split_result
from npu_probe.recording.values.rows import add_logits, add_rows
from npu_probe.storage.format import UNINITIALISED, UNVERIFIED, CallLine

_UNFILLED = (UNINITIALISED, UNVERIFIED)
_NO_VERSION = -2  # no tensor has it, so one that is noted with it counts as changed


class OpenCall(msgspec.Struct, gc=False):
    """What is noted before a module runs, for its records."""

    choice: Choice
    edges: GradientEdges | None  # None if its backward record is not wanted
    call: Call | None  # likewise for its forward record
    writable: dict[int, torch.Tensor]  # its arguments and buffers, by position among the record's inputs
    versions: list[int]  # of those


class ModuleSource:
    def __init__(self, recorder: Recorder, stepper: Stepper, gradients: Gradients, watches: Watches) -> None:
        self._recorder = recorder
        self._stepper = stepper
        self._gradients = gradients
        self._watches = watches
        self._in_root: set[int] = set()  # threads; the quickest way out for the calls of a step that is not selected
        self._unseen = UnseenCode(recorder)
        self._met_roots: set[str] = set()
        self._recorded_roots: set[str] = set()
        self.on_lone_part: Callable[[nn.Module], None] = lambda _: None  # gets the model of a part that is a root
        self._records_modules = recorder.config.level in ("mix", "L0")
        self._adds_rows = recorder.config.task == "tokens"
        recorder.before_step_ends(recorder.values.arrivals.end_step)

    def install(self) -> Callable[[], None]:
        original, recorder, observe, roots = nn.Module.__call__, self._recorder, self.observe, self._in_root

        @internals.hide_from_dynamo(callees_too=False)
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The first test is all that Dynamo sees, if it traces this. The others cover code that it runs.
            if torch.compiler.is_dynamo_compiling() or (not recorder.live and threading.get_ident() in roots):
                return original(module, *args, **kwargs)
            if torch.compiler.is_compiling() or internals.is_traced_or_compiled() or recorder.closed:
                return original(module, *args, **kwargs)
            return observe(original, module, args, kwargs)

        return replace_module_call(__call__)

    def observe(self, original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call `original(module, *args, **kwargs)`, count it if it is a root's, and record it if wanted."""
        recorder = self._recorder
        thread = recorder.thread()
        if thread.inside_root and (not recorder.live or (thread.in_skipped_root and recorder.skips())):
            return original(module, *args, **kwargs)
        caller = thread.frame.module if thread.frame else None
        named = recorder.names.find(module, caller)
        if named is None or (caller is module and named.has_own_call):
            return original(module, *args, **kwargs)
        if thread.inside_root or internals.current_node() is not None:
            return self.record(original, module, named, args, kwargs)
        if named.path not in self._met_roots:
            self._met_roots.add(named.path)
            if (model := recorder.names.model_around(innermost(module), named.path)) is not None:
                self.on_lone_part(model)
        if recorder.skips():
            return self._skip(thread, original, module, args, kwargs)
        is_first_call = self._stepper.enter_root(named.path)
        self._in_root.add(threading.get_ident())
        around = thread.frame
        thread.frame = None if thread.stages else around  # a root stays one inside a stage
        try:
            self._begin_root(innermost(module), named.path, is_first_call)
            return self.record(original, module, named, args, kwargs)
        finally:
            thread.inside_root, thread.root, thread.frame = False, None, around
            self._in_root.discard(threading.get_ident())
            recorder.sync_mode()

    def _skip(
        self, thread: ThreadState, original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a root call that is neither recorded nor counted."""
        thread.in_skipped_root = thread.inside_root = True  # in this order, since other threads look
        try:
            return original(module, *args, **kwargs)
        finally:
            thread.inside_root = thread.in_skipped_root = False
            self._recorder.sync_mode()

    def _begin_root(self, module: nn.Module, path: str, is_first_call: bool) -> None:
        recorder = self._recorder
        recorder.sync_mode()
        if recorder.live and is_first_call:
            with recorder.guarded("listing the parameters"):
                model = None if path in self._recorded_roots else self._model_around(module, path)
                for tensor, role, name in recorder.names.constants(module if model is None else model):
                    recorder.values.name_constant(tensor, role, name)
                    if self._watches.wanted:
                        self._watches.watch_constant(tensor, name)

    def _model_around(self, module: nn.Module, path: str) -> nn.Module | None:
        """The model of a part that is called by itself. Its other parts may be read without ever being called."""
        self._recorded_roots.add(path)
        model = self._recorder.names.model_around(module, path)
        if model is not None and not self._recorder.sees_operators:
            self._recorder.note(
                f"Parts of {class_name(model)} were called outside its own call, as `model.forward(x)` does. "
                "At L0, what it computes after the last of them has no record."
            )
        return model

    def record(
        self, original: Any, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call `original(module, *args, **kwargs)`, and record its inputs and results."""
        recorder = self._recorder
        if not recorder.live:
            return original(module, *args, **kwargs)
        thread = recorder.thread()
        caller = thread.frame
        thread.claim_nodes_for(caller)
        frame = thread.frame = recorder.open_frame(thread, named.path, internals.current_node() is not None)
        frame.module, frame.source = module, recorder.call_sites.caller()
        opened = None
        try:
            try:
                with internals.no_torch_function():
                    opened = self._before(thread, frame, module, named, args, kwargs)
            except Exception as error:
                recorder.fault(f"reading the inputs of module {named.path!r}", error)
            result = original(module, *args, **kwargs)
        except BaseException:  # also how non-reentrant checkpointing ends a recomputation
            if opened is not None and opened.call is not None:
                opened.call.flags += ("raised",)
                recorder.emit(opened.call, frame.source, frame.step)
            raise
        finally:
            thread.claim_nodes_for(frame)
            thread.frame, frame.module = caller, None
        if (frame.compiled or named.has_own_call) and recorder.live and not frame.mutes:
            with recorder.guarded(f"looking for compiled code in module {named.path!r}"):
                call = opened.call if opened is not None else None
                if self._unseen.report(thread, frame, module, named) and call and "compiled" not in call.flags:
                    call.flags += ("compiled",)
        if opened is not None:
            try:
                with internals.no_torch_function():
                    self._after(frame, module, named, opened, result)
            except Exception as error:
                recorder.fault(f"reading the results of module {named.path!r}", error)
        return result

    def _before(
        self,
        thread: ThreadState,
        frame: Frame,
        module: nn.Module,
        named: Named,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> OpenCall | None:
        recorder = self._recorder
        flags = frame.flags = internals.autocast_flags()
        if frame.recomputed:
            flags += ("recomputed",)
        if internals.runs_compiled(module):
            flags += ("compiled",)
            module = innermost(module)
        choice = recorder.selection.choose(named.path, named.op)
        wanted = named.always or (self._records_modules and choice.record and not frame.mutes)
        frame.mutes |= named.mutes
        if not wanted:
            return None
        frame.id = recorder.next_id()
        if named.argument_names is None:
            named.argument_names = positional_names(module.forward)
        call: Call = CallLine(frame.id, "module", "forward", named.path, named.op)
        given = split_arguments(named.argument_names, args, kwargs, call.arguments)
        edges = None
        if torch.is_grad_enabled() and recorder.wants("backward", frame.root):
            edges = self._gradients.note_inputs(module, given)
        if not recorder.wants("forward", frame.root):
            return OpenCall(choice, edges, None, {}, [])
        parent = frame.outer and frame.outer.nearest_recorded()
        call.parent = parent.id if parent else None
        call.call, call.root, call.thread = frame.call, frame.root, thread.number
        call.flags, call.keywords = flags, tuple(kwargs)
        call.inputs = recorder.values.read_all(given, "activation", choice)
        if self._adds_rows:
            add_rows(recorder.values, given, call.inputs, choice)
        writable = {index: tensor for index, (_, tensor) in enumerate(given)}
        parameters, buffers = internals.own_tensors(module)
        for role, tensors in (("parameter", parameters), ("buffer", buffers)):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if role == "buffer" and not nn.parameter.is_lazy(tensor):
                        writable[len(call.inputs)] = tensor
                    known = recorder.values.read_constant(tensor, role, choice, named.path, name)
                    call.inputs.append((name, known, role, False))
        add_settings(vars(module), call.arguments)
        return OpenCall(choice, edges, call, writable, internals.versions(writable.values()))

    def _after(self, frame: Frame, module: nn.Module, named: Named, opened: OpenCall, result: Any) -> None:
        recorder, call = self._recorder, opened.call
        outputs = split_result(result, call.returned if call is not None else {})
        if opened.edges is not None:
            self._gradients.follow(frame, named.op, opened.choice, opened.edges, outputs)
        if call is not None:
            call.outputs = recorder.values.read_all(outputs, "activation", opened.choice, call.id)
            if self._adds_rows:
                add_rows(recorder.values, outputs, call.outputs, opened.choice)
                if frame.outer is None:
                    given = [(call.inputs[index][0], tensor) for index, tensor in opened.writable.items()]
                    add_logits(recorder.values, given, outputs, call.outputs)
            if call.inputs and call.inputs[-1][2] == "buffer":
                _take_up_new_buffers(module, call, opened)
            for place, (index, tensor) in enumerate(opened.writable.items()):
                # An inference tensor has no version, and an undeclared write does not raise it.
                if call.inputs[index][1].line.status in _UNFILLED and not recorder.values.is_partly_unwritten(tensor):
                    opened.versions[place] = _NO_VERSION
            if (versions := internals.versions(opened.writable.values())) != opened.versions:
                self._add_writes(call, opened, versions, outputs)
            if frame.writes:
                frame.add_writes(call)
            recorder.emit(call, frame.source, frame.step)

    def _add_writes(self, call: Call, opened: OpenCall, versions: list[int], outputs: Tensors) -> None:
        """Inputs and buffers that the call changed are results too."""
        changed = {
            index for index, old, new in zip(opened.writable, opened.versions, versions, strict=True) if old != new
        }
        # Batch norm bumps only the version of its counter.
        every_buffer = any(call.inputs[index][2] == "buffer" for index in changed)
        for index, tensor in opened.writable.items():
            path, before, role, _ = call.inputs[index]
            if index in changed or (every_buffer and role == "buffer"):
                call.inputs[index] = (path, before, role, True)
                if not any(tensor is output for _, output in outputs):
                    after = self._recorder.values.read(tensor, role, opened.choice, call.id, doubt=True)
                    call.outputs.append((path, after, role, True))


def _take_up_new_buffers(module: nn.Module, call: Call, opened: OpenCall) -> None:
    """Puts in the buffers that the call has assigned anew, as changed."""
    buffers = internals.own_tensors(innermost(module))[1]
    for place, (index, tensor) in enumerate(opened.writable.items()):
        name, _, role, _ = call.inputs[index]
        now = buffers.get(name) if role == "buffer" else None
        if now is not None and now is not tensor and now.device == tensor.device:  # and not just offloaded
            opened.writable[index], opened.versions[place] = now, _NO_VERSION
