"""Records modules whose class has its own `__call__` that goes around `nn.Module.__call__`, as vLLM's models do."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from npu_probe.recording.naming import Named
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims.patches import Observer, observe_method
from npu_probe.recording.stepping import Stepper


class OwnCalls:
    """Wraps each such `__call__` when the first module of its class gets a name."""

    def __init__(self, recorder: Recorder, stepper: Stepper, observe: Observer) -> None:
        self._recorder = recorder
        self._stepper = stepper
        self._observe = observe
        self._is_wrapped: dict[type, bool] = {}
        self._undo = contextlib.ExitStack()

    def install(self) -> Callable[[], None]:
        self._recorder.names.listen(self._on_named)
        return self._undo.close

    def _on_named(self, module: nn.Module, named: Named, is_running: bool) -> None:
        classes = [*itertools.takewhile(lambda each: each is not nn.Module, type(module).__mro__)]
        for each in classes:
            if each not in self._is_wrapped:
                self._is_wrapped[each] = _goes_around(vars(each).get("__call__"))
                if self._is_wrapped[each]:
                    self._undo.callback(observe_method(each, "__call__", self._observe_call))
        named.has_own_call = any(self._is_wrapped[each] for each in classes)
        if named.has_own_call and is_running:  # too late for this call, but the next one begins a step
            self._stepper.note_running_root(named.path)

    def _observe_call(self, original: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(module, nn.Module):  # the class is a mixin
            return original(module, *args, **kwargs)
        return self._observe(original, module, args, kwargs)


def _goes_around(call: object) -> bool:
    """Whether a class's `__call__` may run the module by another way than its parent's `__call__`."""
    function = inspect.unwrap(call) if isinstance(call, FunctionType) else None
    if not isinstance(function, FunctionType) or (function.__module__ or "").startswith("torch."):
        return False
    names = function.__code__.co_names
    return "forward" in names or "__call__" not in names
