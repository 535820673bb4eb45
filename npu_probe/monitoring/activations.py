"""The outputs of chosen modules, and their gradients."""

import contextlib
from typing import Any

import torch
from torch import nn

from npu_probe.config import MonitorOptions
from npu_probe.errors import ConfigError
from npu_probe.monitoring.adapters.base import Adapter
from npu_probe.monitoring.observer import Observer
from npu_probe.recording.naming import class_name
from npu_probe.recording.selection import matches
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import observe_module_calls
from npu_probe.recording.values.arguments import split_result

Chosen = dict[int, tuple[str, nn.Module]]


def choose_modules(options: MonitorOptions, adapter: Adapter) -> Chosen:
    """By `id`. The module is held too, so that the id stays its own."""
    if not {"activation", "activation_grad"} & set(options.quantities):
        return {}
    chosen: Chosen = {}
    known = list(adapter.modules())
    for path, module in known:
        if any(matches(pattern, (path, class_name(module))) for pattern in options.modules or ("*",)):
            chosen.setdefault(id(module), (path, module))
    if not chosen and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        examples = ", ".join(repr(path) for path, _ in known[1:4])
        raise ConfigError(
            f"Option 'modules' matches no module: {', '.join(options.modules)}. "
            f"Give globs on whole paths, such as {examples or '*'}, or class names."
        )
    return chosen


def follow_activations(chosen: Chosen, observer: Observer, undo: contextlib.ExitStack) -> None:
    """Hooks on the modules would follow them into copies and pickles."""
    called: set[int] = set()

    def observe(original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = original(module, *args, **kwargs)
        if id(module) in chosen and observer.readings is not None and (module.training or torch.is_grad_enabled()):
            called.add(id(module))
            _read(chosen[id(module)][0], result, observer)
        return result

    def report_silence() -> None:
        if not called:
            observer.warn(
                "No activation was recorded: no module that `modules` names was called outside compiled code."
            )

    undo.callback(report_silence)
    undo.callback(observe_module_calls(observe))


def _read(path: str, result: object, observer: Observer) -> None:
    with internals.no_torch_function():
        tensors = split_result(result, {})
        output = next((tensor for _, tensor in tensors if tensor.is_floating_point()), None)
        if output is None or internals.transforms_active():
            return
        if observer.wants("activation") and internals.current_node() is None:  # else it is being recomputed
            observer.activation(path, "activation", output)
        if observer.wants("activation_grad") and output.grad_fn is not None:
            output.register_hook(
                lambda grad: None if grad is None else observer.activation(path, "activation_grad", grad)
            )
