"""Records module calls, by wrapping `nn.Module.__call__`.

Global hooks would miss keyword inputs and whatever the user's own hooks change. Hooks on each module would
switch off fused fast paths, and follow the model into copies and pickles.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from npu_probe.errors import NonFiniteError
from npu_probe.recording.context import Call, Frame
from npu_probe.recording.naming import Named, innermost, join, positional_names
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import replace_module_call
from npu_probe.recording.sources.gradients import GradientEdges, Gradients
from npu_probe.recording.sources.targeted.watches import Watches
from npu_probe.recording.stepping import Stepper
from npu_probe.recording.values.arguments import Tensors, is_setting, split, split_result, to_json
from npu_probe.storage.format import CallLine

Given = list[tuple[int, torch.Tensor, int]]  # a position among a call's inputs, the tensor, and its version then


class ModuleSource:
    def __init__(self, recorder: Recorder, stepper: Stepper, gradients: Gradients, watches: Watches) -> None:
        self._recorder = recorder
        self._stepper = stepper
        self._gradients = gradients
        self._watches = watches
        self._in_root: set[int] = set()  # threads; the quickest way out for the calls of a step that is not selected
        self._records_modules = recorder.config.level in ("mix", "L0")
        recorder.before_step_ends(recorder.values.arrivals.end_step)

    def install(self) -> Callable[[], None]:
        original, recorder, observe, roots = nn.Module.__call__, self._recorder, self._observe, self._in_root

        @internals.hide_from_dynamo(callees_too=False)
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The first test is all that Dynamo sees, if it traces this. The others cover code that it runs.
            if torch.compiler.is_dynamo_compiling() or (not recorder.live and threading.get_ident() in roots):
                return original(module, *args, **kwargs)
            if torch.compiler.is_compiling() or internals.is_traced_or_compiled() or recorder.closed:
                return original(module, *args, **kwargs)
            return observe(original, module, args, kwargs)

        return replace_module_call(__call__)

    def wrap_record(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Has every call go through `wrap(self.record)`."""
        self.record = wrap(self.record)  # type: ignore[method-assign]

    def _observe(self, original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        thread = recorder.thread()
        if thread.inside_root and not recorder.live:
            return original(module, *args, **kwargs)
        named = recorder.names.find(module, thread.frame.module if thread.frame else None)
        if named is None:
            return original(module, *args, **kwargs)
        if thread.inside_root or internals.current_node() is not None:
            return self.record(original, module, named, args, kwargs)
        is_first_call = self._stepper.enter_root(named.path)
        self._in_root.add(threading.get_ident())
        around = thread.frame
        thread.frame = None if thread.stages else around  # a root stays one inside a stage
        try:
            self._begin_root(module, is_first_call)
            return self.record(original, module, named, args, kwargs)
        finally:
            thread.inside_root, thread.root, thread.frame = False, None, around
            self._in_root.discard(threading.get_ident())
            recorder.sync_mode()

    def _begin_root(self, module: nn.Module, is_first_call: bool) -> None:
        recorder = self._recorder
        recorder.sync_mode()
        if recorder.live and is_first_call:
            try:
                with internals.no_torch_function():
                    for tensor, role, name in recorder.names.constants(innermost(module)):
                        recorder.values.name_constant(tensor, role, name)
                        self._watches.watch_constant(tensor, name)
            except NonFiniteError:
                raise
            except Exception as error:
                recorder.fault("listing the parameters", error)

    def record(
        self, original: Any, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recorder = self._recorder
        if not recorder.live:
            return original(module, *args, **kwargs)
        thread = recorder.thread()
        caller = thread.frame
        thread.claim_nodes_for(caller)
        frame = thread.frame = recorder.open_frame(thread, named.path, recomputed=internals.current_node() is not None)
        frame.module, frame.source = module, recorder.call_sites.caller(ours=2)
        call = edges = None
        given: Given = []
        try:
            with internals.no_torch_function():
                call, edges = self._before(frame, module, named, args, kwargs, given)
        except Exception as error:
            recorder.fault(f"reading the inputs of module {named.path!r}", error)
        try:
            result = original(module, *args, **kwargs)
        except BaseException:
            if call is not None:  # also how non-reentrant checkpointing ends a recomputation
                call.flags += ("raised",)
                recorder.emit(call, frame.source, frame.step)
            raise
        finally:
            thread.claim_nodes_for(frame)
            thread.frame, frame.module = caller, None
        try:
            with internals.no_torch_function():
                self._after(frame, named, call, edges, result, _as_they_are(module, call, given))
        except NonFiniteError:
            raise
        except Exception as error:
            recorder.fault(f"reading the results of module {named.path!r}", error)
        return result

    def _before(
        self, frame: Frame, module: nn.Module, named: Named, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given
    ) -> tuple[Call | None, GradientEdges | None]:
        recorder = self._recorder
        frame.flags = internals.autocast_flags()
        flags = frame.flags + ("recomputed",) * frame.recomputed
        if internals.runs_compiled(module):
            flags += ("compiled",)
            hidden = "its submodules and fused operators have records only with the backend 'npu_probe'"
            recorder.note(f"Module {named.path!r} is compiled: {hidden}.")
            module = innermost(module)
        choice = recorder.selection.choose(named.path, named.op)
        wanted = named.always or (self._records_modules and choice.record and not frame.mutes)
        frame.mutes |= named.mutes
        if not wanted:
            return None, None
        frame.id = recorder.next_id()
        if named.argument_names is None:
            named.argument_names = positional_names(module.forward)
        call: Call = CallLine(frame.id, "module", "forward", named.path, named.op, flags=flags)
        inputs: Tensors = []
        for index, argument in enumerate(args):
            name = named.argument_names[index] if index < len(named.argument_names) else str(index)
            split(argument, name, inputs, call.arguments)
        call.keywords = tuple(kwargs)
        for name, argument in kwargs.items():
            split(argument, name, inputs, call.arguments)
        edges = self._gradients.note_inputs(module, inputs) if recorder.wants("backward", frame.root) else None
        if not recorder.wants("forward", frame.root):
            return None, edges
        parent = frame.outer and frame.outer.nearest_recorded()
        call.parent = parent.id if parent else None
        call.call, call.root, call.thread = frame.call, frame.root, recorder.thread().number
        for path, tensor in inputs:
            known = recorder.values.read(tensor, "activation", choice)
            given.append((len(call.inputs), tensor, internals.version(tensor)))
            call.inputs.append((path, known, known.role, False))
        parameters, buffers = internals.own_tensors(module)
        for role, tensors in (("parameter", parameters), ("buffer", buffers)):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if role == "buffer" and not nn.parameter.is_lazy(tensor):
                        given.append((len(call.inputs), tensor, internals.version(tensor)))
                    known = recorder.values.read_constant(tensor, role, choice, join(named.path, name))
                    call.inputs.append((name, known, role, False))
        attributes = vars(module)
        if named.attribute_count != len(attributes):
            named.attribute_count, named.attribute_names = len(attributes), [n for n in attributes if n[0] != "_"]
        for name in named.attribute_names:
            attribute = attributes.get(name)
            as_it_is = type(attribute) is bool or (type(attribute) is int and abs(attribute) < 2**63)
            if as_it_is or is_setting(attribute):
                key = f"self.{name}" if name in call.arguments else name
                call.arguments[key] = attribute if as_it_is else to_json(attribute)
        return call, edges

    def _after(
        self, frame: Frame, named: Named, call: Call | None, edges: GradientEdges | None, result: Any, given: Given
    ) -> None:
        if call is None and edges is None:
            return
        recorder = self._recorder
        choice = recorder.selection.choose(named.path, named.op)
        outputs: Tensors = []
        split_result(result, outputs, call.returned if call is not None else {})
        if edges is not None:
            self._gradients.follow(frame, named.op, choice, edges, outputs)
        if call is not None:
            for path, tensor in outputs:
                known = recorder.values.read(tensor, "activation", choice, producer=call.id)
                call.outputs.append((path, known, known.role, False))
            self._add_writes(call, choice, given, outputs)
            frame.add_writes(call)
            recorder.emit(call, frame.source, frame.step)

    def _add_writes(self, call: Call, choice: Choice, given: Given, outputs: Tensors) -> None:
        """Inputs and buffers that the call changed are results too."""
        changed = {index for index, tensor, version in given if internals.version(tensor) != version}
        if not changed:
            return
        # Batch norm bumps only the version of its counter.
        every_buffer = any(call.inputs[index][2] == "buffer" for index in changed)
        for index, tensor, _ in given:
            path, before, role, _ = call.inputs[index]
            if index in changed or (every_buffer and role == "buffer"):
                call.inputs[index] = (path, before, role, True)
                if not any(tensor is output for _, output in outputs):
                    after = self._recorder.values.read(tensor, role, choice, producer=call.id, doubt=True)
                    call.outputs.append((path, after, role, True))


def _as_they_are(module: nn.Module, call: Call | None, given: Given) -> Given:
    """Puts in the buffers that the call has assigned anew, with a version that no tensor has."""
    if call is None or not given or call.inputs[given[-1][0]][2] != "buffer":
        return given
    buffers = internals.own_tensors(innermost(module))[1]
    for place, (index, tensor, _) in enumerate(given):
        name, _, role, _ = call.inputs[index]
        now = buffers.get(name) if role == "buffer" else None
        if now is not None and now is not tensor and now.device == tensor.device:  # and not just offloaded
            given[place] = index, now, -2
    return given
