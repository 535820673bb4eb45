"""Records the module calls that go around `nn.Module.__call__`.

vLLM gives its models a `__call__` of their own, and SGLang calls a model's `forward`.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import fx, nn

from npu_probe.recording.naming import Named, running_methods
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims.patches import Observer, observe_method
from npu_probe.recording.stepping import Stepper


class OwnCalls:
    """Wraps such a `__call__` when the first module of its class gets a name, and a `forward` once it was called so."""

    def __init__(self, recorder: Recorder, stepper: Stepper, observe: Observer) -> None:
        self._recorder = recorder
        self._stepper = stepper
        self._observe = observe
        self._is_wrapped: dict[type, bool] = {}
        self._has_wrapped_forward: set[type] = set()
        self._undo = contextlib.ExitStack()

    def install(self) -> Callable[[], None]:
        self._recorder.names.listen(self._on_named)
        return self._undo.close

    def catch_next_call(self, model: nn.Module) -> None:
        """A part of the model is being called as a root. If the model is running unseen, its next call will not."""
        named = self._recorder.names.find(model, None)
        methods = {name for module, name in running_methods() if module is model}
        if named is None or not methods & {"forward", "__call__"}:
            return
        self._stepper.note_running_root(named.path)
        kind = type(model)
        is_plain = isinstance(inspect.getattr_static(kind, "forward"), FunctionType)
        if is_plain and not named.has_own_call and kind not in self._has_wrapped_forward:
            self._has_wrapped_forward.add(kind)
            self._undo.callback(observe_method(kind, "forward", self._observe_forward))

    def _on_named(self, module: nn.Module, named: Named) -> None:
        classes = [*itertools.takewhile(lambda each: each is not nn.Module, type(module).__mro__)]
        for each in classes:
            if each not in self._is_wrapped:
                self._is_wrapped[each] = _goes_around(vars(each).get("__call__"))
                if self._is_wrapped[each]:
                    self._undo.callback(observe_method(each, "__call__", self._observe_call))
        named.has_own_call = any(self._is_wrapped[each] for each in classes)

    def _observe_call(self, original: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(module, nn.Module):  # the class is a mixin
            return original(module, *args, **kwargs)
        return self._observe_unless_traced(original, module, args, kwargs)

    def _observe_forward(self, original: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._recorder.thread()
        if thread.inside_root or (thread.frame is not None and thread.frame.module is module):
            return original(module, *args, **kwargs)  # it came through `__call__`, or is no model here
        return self._observe_unless_traced(original, module, args, kwargs)

    def _observe_unless_traced(self, original: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """While it traces, `torch.fx` takes `nn.Module.__call__` from us, but not these methods."""
        if any(issubclass(type(each), fx.Proxy) for each in (*args, *kwargs.values())):
            return original(module, *args, **kwargs)
        return self._observe(original, module, args, kwargs)


def _goes_around(call: object) -> bool:
    """Whether a class's `__call__` may run the module by another way than its parent's `__call__`."""
    function = inspect.unwrap(call) if isinstance(call, FunctionType) else None
    if not isinstance(function, FunctionType) or (function.__module__ or "").startswith("torch."):
        return False
    names = function.__code__.co_names
    return "forward" in names or "__call__" not in names
