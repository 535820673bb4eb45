"""Puts a function around every eager module call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from npu_probe.patching import patch
from npu_probe.recording.shims import internals

Observer = Callable[[Any, nn.Module, tuple[Any, ...], dict[str, Any]], Any]  # its first argument makes the call


def observe_module_calls(observe: Observer) -> Callable[[], None]:
    """Returns the undo. If others have patched over us by then, `observe` is still called."""
    original = nn.Module.__call__

    @internals.hide_from_dynamo(callees_too=False)
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.is_traced_or_compiled():
            return original(module, *args, **kwargs)
        return observe(original, module, args, kwargs)

    return replace_module_call(__call__)


def replace_module_call(replacement: Callable[..., Any]) -> Callable[[], None]:
    unpatch = patch(nn.Module, "__call__", replacement)
    internals.declare_plain_module_call(replacement)

    def undo() -> None:
        unpatch()
        internals.declare_plain_module_call(nn.Module.__call__)

    return undo
