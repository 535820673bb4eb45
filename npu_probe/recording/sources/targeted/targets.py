"""Records what the user singles out: saved values and traced callables."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from npu_probe.errors import ConfigError
from npu_probe.patching import patch
from npu_probe.recording.call_sites import Source
from npu_probe.recording.context import Call, Frame
from npu_probe.recording.naming import Named, join, positional_names
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.modules import ModuleSource
from npu_probe.recording.values.arguments import Tensors, split
from npu_probe.storage.format import CallLine

_IN_FULL = Choice(record=True, save=True, any_size=True)


def check_name(name: object, usage: str) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"This needs a name, not this {type(name).__name__}. Call {usage}.")


class Targets:
    def __init__(self, recorder: Recorder, modules: ModuleSource) -> None:
        self._recorder = recorder
        self._modules = modules
        self._gradient_hooks: list[Callable[[], None]] = []
        self._traces: list[Callable[[], None]] = []
        self._leaf_hooks: dict[tuple[str, int], RemovableHandle] = {}
        recorder.before_step_ends(lambda: _undo_all(self._gradient_hooks))
        recorder.before_step_ends(self._leaf_hooks.clear)

    def install(self) -> Callable[[], None]:
        return lambda: _undo_all(self._traces)

    def save(self, name: str, value: object, backward: bool) -> None:
        check_name(name, "save(name, value)")
        recorder = self._recorder
        if not recorder.live:
            return
        frame, source = recorder.thread().frame, recorder.call_sites.caller()
        tensors: Tensors = []
        with recorder.guarded(f"saving {name!r}"):
            plain: dict[str, Any] = {}
            split(value, "value", tensors, plain)
            record_value(recorder, name, tensors, plain, "forward", frame, source)
        for path, tensor in tensors if backward else ():
            if tensor.requires_grad and not internals.transforms_active():
                own_name = name + path.removeprefix("value")
                earlier = self._leaf_hooks.get((own_name, id(tensor)))  # a parameter is saved in each micro-batch
                if earlier is None or earlier.hooks_dict_ref() is None:
                    handle = tensor.register_hook(functools.partial(self._record_gradient, own_name, frame, source))
                    self._gradient_hooks.append(handle.remove)
                    if tensor.is_leaf:
                        self._leaf_hooks[own_name, id(tensor)] = handle

    @internals.hide_from_dynamo(callees_too=True)
    def _record_gradient(
        self, name: str, frame: Frame | None, source: Source | None, grad: torch.Tensor | None
    ) -> None:
        if grad is None:
            return
        with self._recorder.guarded(f"saving the gradient of {name!r}"):
            record_value(self._recorder, f"{name}:grad", [("value", grad)], {}, "backward", frame, source)

    def trace(self, owner: object, attribute: str, name: str) -> Callable[[], None]:
        function = getattr(owner, attribute, None)
        if not callable(function) or isinstance(function, nn.Module | type):
            raise ConfigError(f"{owner!r} has no function {attribute!r} to trace. Give its owner and its name.")
        recorder, record = self._recorder, self._modules.record
        stand_in, argument_names = nn.Module(), positional_names(function)

        def untraced(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        @functools.wraps(function)
        @internals.hide_from_dynamo(callees_too=False)
        def traced(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or internals.is_traced_or_compiled() or not recorder.live:
                return function(*args, **kwargs)
            if recorder.skips():
                return function(*args, **kwargs)
            frame = recorder.thread().frame
            named = Named(stand_in, join(frame.path if frame else "", f"({name})"), weakref.ref(stand_in))
            named.op, named.argument_names, named.always = name, argument_names, True
            return record(untraced, stand_in, named, args, kwargs)

        declared = inspect.getattr_static(owner, attribute, None)
        takes_no_instance = isinstance(owner, type) and isinstance(declared, staticmethod | classmethod)
        try:
            self._traces.append(patch(owner, attribute, staticmethod(traced) if takes_no_instance else traced))
        except (AttributeError, TypeError) as error:
            raise ConfigError(f"Cannot trace {attribute!r}: {error}. Trace a Python function that calls it.") from None
        return self._traces[-1]


def record_value(
    recorder: Recorder,
    name: str,
    tensors: Tensors,
    plain: dict[str, Any],
    phase: str,
    frame: Frame | None,
    source: Source | None,
    is_fresh: bool = False,
) -> None:
    """`is_fresh` is for a compiled graph, whose kernels reuse memory unseen."""
    root = frame.root if frame else recorder.root
    if not recorder.wants(phase, root):
        return
    call: Call = CallLine(recorder.next_id(), "value", phase, "", "save", name=name, root=root, arguments=plain)
    if frame is not None:
        outer = frame.nearest_recorded()
        call.module, call.call, call.flags = frame.path, frame.call, frame.flags
        call.parent = recorder.passes.record_id(frame) if phase == "backward" else outer.id if outer else None
    is_recomputed = frame.recomputed if frame is not None else False
    if phase == "forward" and (is_recomputed or (internals.current_node() is not None and torch.is_grad_enabled())):
        call.name, call.flags = f"{name}:recomputed", (*call.flags, "recomputed")
    role = "gradient" if phase == "backward" else "activation"
    read = recorder.values.read_apart if is_fresh else recorder.values.read
    call.inputs = call.outputs = [(path, read(tensor, role, _IN_FULL), role, False) for path, tensor in tensors]
    recorder.emit(call, source, recorder.step)


def _undo_all(undos: list[Callable[[], None]]) -> None:
    while undos:
        undos.pop()()
