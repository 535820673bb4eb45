"""Records a model and its reference in this process, for `compare` on models and functions."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from npu_probe.errors import ConfigError
from npu_probe.recording.following.weights import forget_followed_weights, has_followed_weights
from npu_probe.recording.probe import capture
from npu_probe.recording.shims import internals

Subject = nn.Module | Callable[..., Any]
Run = Callable[[Any], object]
_CPU = torch.device("cpu")


class Function(nn.Module):
    """A plain function as a model, so that its arguments and results are edges."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = [function]  # a bound method's module is no child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function[0](*args, **kwargs)


def record_both(
    target: Subject, reference: Subject | None, folder: Path, run: Run | None, inputs: Any, follow: bool, **options: Any
) -> tuple[Path, Path]:
    """Runs both from the same random state, and leaves them and it as they were. Returns the two dumps."""
    if (run is None) == (inputs is None):
        raise ConfigError("To compare models, give either `inputs=(x, ...)` or `run=lambda model: ...`.")
    if reference is not None and not callable(reference):
        raise ConfigError(f"The reference of a model or function cannot be a {type(reference).__name__}. Give another.")
    mine = target if isinstance(target, nn.Module) else Function(target)
    theirs = _float32_copy(mine) if reference is None else reference
    theirs = theirs if isinstance(theirs, nn.Module) else Function(theirs)
    form = (torch.float32, _CPU) if reference is None else _form(theirs)
    paths = folder / "target", folder / "reference"
    options = {"task": "tensor", "overwrite": True, **options}
    with _restored(mine), capture(mine, paths[0], **options):
        (run or _caller(inputs))(mine)
    cast = _inputs_cast(theirs, None if reference is not None and form == _form(mine) else form)
    with _restored(theirs), cast, capture(theirs, paths[1], follow=paths[0] if follow else None, **options):
        (run or _caller(inputs))(theirs)
    return paths


def _float32_copy(model: nn.Module) -> nn.Module:
    if isinstance(model, Function):
        return model
    # Copied one by one, so that the device never holds a second model.
    memo: dict[int, Any] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        wide = tensor.detach().to(_CPU, torch.float32 if tensor.is_floating_point() else None, copy=True)
        memo[id(tensor)] = nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide
    return copy.deepcopy(model, memo)


def _form(model: nn.Module) -> tuple[torch.dtype, torch.device] | None:
    """The dtype and device of its first real parameter."""
    return next(((each.dtype, each.device) for each in model.parameters() if each.is_floating_point()), None)


@contextlib.contextmanager
def _inputs_cast(model: nn.Module, form: tuple[torch.dtype, torch.device] | None) -> Iterator[None]:
    """Both runs are given the same tensors, so the reference moves them to its device and widens the narrower ones."""
    if form is None:
        yield
        return

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize <= form[0].itemsize
        return tensor.to(form[1], form[0] if is_narrow else None)

    def hook(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return internals.map_tensors(cast, (args, kwargs))

    with model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True):
        yield


def _caller(inputs: Any) -> Run:
    """Calls a model on copies of the inputs, and runs backward from the same random gradients if any are needed."""
    with internals.unobserved():
        copies = internals.map_tensors(lambda each: each.detach().clone().requires_grad_(each.requires_grad), inputs)

    def call(model: nn.Module) -> None:
        arguments = copies if isinstance(copies, tuple | list) else (copies,)
        result = model(**copies) if isinstance(copies, Mapping) else model(*arguments)
        results = [each for each in internals.leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
        generator = torch.Generator().manual_seed(0)
        with internals.unobserved():  # each dtype holds these exactly
            gradients = [
                torch.randn(each.shape, generator=generator).mul(16).round().div(16).to(each) for each in results
            ]
            gradients = [each if each.dim() else torch.ones_like(each) for each in gradients]
        if results:
            torch.autograd.backward(results, gradients)

    return call


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Starts with no gradients, and afterwards puts back those, the weights, the buffers and the random state."""
    tables = [table for module in model.modules() for table in internals.own_tensors(module)]
    members = [dict(table) for table in tables]
    tensors = {each for table in members for each in table.values() if each is not None}
    saved = {each: each.detach().to(_CPU, copy=True) for each in tensors if not nn.parameter.is_lazy(each)}
    gradients = {each: each.grad for each in saved if each.is_leaf}
    modes, had_followed = {module: module.training for module in model.modules()}, has_followed_weights(model)
    devices = {each.device for each in saved if each.device.type not in ("cpu", "meta")}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        for device in devices:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for each in gradients:
            each.grad = None
        try:
            yield
        finally:
            for table, before in zip(tables, members, strict=True):
                table.update(before)
            with torch.no_grad():
                for each, value in saved.items():
                    each.data.copy_(value)
            for each, gradient in gradients.items():
                each.grad = gradient
            for module, mode in modes.items():
                module.training = mode
            if not had_followed:
                forget_followed_weights(model)
