"""Ways into a training step that all adapters use."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from npu_probe.monitoring.adapters.base import Listener, Part
from npu_probe.recording.naming import innermost, join
from npu_probe.recording.shims import internals


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without DDP, FSDP, compile and checkpoint wrappers."""
    module = innermost(module)
    yield path, module
    for name, child in module.named_children():
        yield from walk(child, join(path, name))


def around_update(
    optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None], undo: contextlib.ExitStack
) -> None:
    """If `step` is given a closure, the gradients exist only once that has run, so `before` waits for it."""

    def pre_hook(called: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.is_inner_update(called):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return before()
        waiting = [before]

        @functools.wraps(closure)
        def observed() -> Any:
            loss = closure()
            while waiting:
                waiting.pop()()
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    def post_hook(called: Optimizer, *_: object) -> None:
        if not internals.is_inner_update(called):
            after()

    undo.callback(optimizer.register_step_pre_hook(torch.compiler.disable(pre_hook)).remove)
    undo.callback(optimizer.register_step_post_hook(torch.compiler.disable(post_hook)).remove)


def on_accumulated(
    parameters: Iterable[nn.Parameter], action: Callable[[nn.Parameter], None], undo: contextlib.ExitStack
) -> None:
    """Runs when backward has added to `.grad`, ahead of the hooks by which frameworks reduce it."""

    @internals.hide_from_dynamo(callees_too=True)
    def hook(parameter: Any) -> None:
        if not torch.compiler.is_compiling():
            action(parameter)

    for parameter in parameters:
        if parameter.requires_grad and parameter.is_leaf and not nn.parameter.is_lazy(parameter):
            undo.callback(parameter.register_post_accumulate_grad_hook(hook).remove)


def report_accumulated(parameters: Iterable[nn.Parameter], listener: Listener, undo: contextlib.ExitStack) -> None:
    """`local_grad`, for a framework that lets micro-batches add up in `.grad`."""

    def report(parameter: nn.Parameter) -> None:
        listener.before_reduction(lambda: [] if parameter.grad is None else [Part(parameter, parameter.grad)])

    on_accumulated(parameters, report, undo)
