"""Records a model and its reference in this process, for `compare` on models and functions."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from npu_probe.errors import ConfigError
from npu_probe.recording.following.weights import forget_followed_weights, has_followed_weights
from npu_probe.recording.probe import capture
from npu_probe.recording.shims import internals

Subject = nn.Module | Callable[..., Any]
Run = Callable[[Any], object]
T = TypeVar("T")
_Form = tuple[torch.dtype, torch.device]
_WIDE: _Form = torch.float32, torch.device("cpu")


class Function(nn.Module):
    """A plain function as a model, so that its arguments and results are edges. A method's module is its child."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        owner = getattr(function, "__self__", None)
        self.model = owner if isinstance(owner, nn.Module) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def record_both(
    target: Subject, reference: Subject | None, folder: Path, run: Run | None, inputs: Any, follow: bool, **options: Any
) -> tuple[Path, Path]:
    """Runs both from the same random state, and leaves them and it as they were. Returns the two dumps."""
    if (run is None) == (inputs is None):
        raise ConfigError("To compare models, give either `inputs=(x, ...)` or `run=lambda model: ...`.")
    if reference is not None and not callable(reference):
        raise ConfigError(f"The reference of a model or function cannot be a {type(reference).__name__}. Give another.")
    mine = target if isinstance(target, nn.Module) else Function(target)
    if any(map(nn.parameter.is_lazy, mine.parameters())):
        raise ConfigError("The model has lazy parameters, which are not yet there to compare. Call it once before.")
    theirs = _float32_copy(mine) if reference is None else reference
    theirs = theirs if isinstance(theirs, nn.Module) else Function(theirs)
    paths = folder / "target", folder / "reference"
    options = {"task": "tensor", "overwrite": True, **options}
    work = run or _caller(inputs)
    with _restored(mine), capture(mine, paths[0], **options):
        work(mine)
    work, form = run or _caller(inputs), _WIDE if reference is None else _form(theirs)
    cast = _inputs_cast(theirs, _form(mine), form) if form and form != _form(mine) else contextlib.nullcontext()
    with _restored(theirs), cast, capture(theirs, paths[1], follow=paths[0] if follow else None, **options):
        work(theirs)
    return paths


class _Copying(TorchFunctionMode):
    """Has `deepcopy` make each tensor with a function of ours. Its own way refuses those that have a history."""

    def __init__(self, make: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._make = make

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._make(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _float32_copy(model: nn.Module) -> nn.Module:
    """It is made tensor by tensor, so that the device never holds a second model."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(_WIDE[1], _WIDE[0] if tensor.is_floating_point() else None, copy=True)

    parameters = {id(each): nn.Parameter(widened(each), each.requires_grad) for each in model.parameters()}
    with _Copying(widened):
        return copy.deepcopy(model, parameters)


def _copy_of(inputs: T) -> T:
    """With the same strides and aliases, which a kernel may get wrong, and with no history."""
    storages: dict[Any, Any] = {}
    with _Copying(lambda each: copy.deepcopy(each.detach(), storages).requires_grad_(each.requires_grad)):
        return copy.deepcopy(inputs)


def _form(model: nn.Module) -> _Form | None:
    """The dtype and device of its first real parameter."""
    return next(((each.dtype, each.device) for each in model.parameters() if each.is_floating_point()), None)


@contextlib.contextmanager
def _inputs_cast(model: nn.Module, source: _Form | None, form: _Form) -> Iterator[None]:
    """Both runs are given the same tensors, so the reference casts those that its outermost calls get."""
    depth = 0

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize <= form[0].itemsize
        return tensor.to(form[1], form[0] if is_narrow or (source and tensor.dtype == source[0]) else None)

    def enter(_: nn.Module, args: Any, kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        return internals.map_tensors(cast, (args, kwargs)) if depth == 1 else None

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _caller(inputs: Any) -> Run:
    """Calls a model on copies of the inputs, and runs backward from the same random gradients if any are needed."""
    copies = _copy_of(inputs)

    def call(model: nn.Module) -> None:
        arguments = copies if isinstance(copies, tuple | list) else (copies,)
        result = model(**copies) if isinstance(copies, Mapping) else model(*arguments)
        results = [each for each in internals.leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
        generator = torch.Generator().manual_seed(0)
        with internals.unobserved():  # sixteenths, which each dtype holds exactly
            drawn = [torch.randn(each.shape, generator=generator).mul(16).round().div(16).to(each) for each in results]
            gradients = [each if each.dim() else torch.ones_like(each) for each in drawn]
        if results:
            torch.autograd.backward(results, gradients)

    return call


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Starts with no gradients. Afterwards it puts back those, the model's state, its inputs and the random state."""
    tables = [table for module in model.modules() for table in (vars(module), *internals.own_tensors(module))]
    members = [dict(table) for table in tables]
    saved: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}  # memory, values, gradient

    def save(*nest: Any) -> None:
        with internals.unobserved():
            for each in internals.leaves(nest):
                if isinstance(each, torch.Tensor) and each not in saved:
                    saved[each] = each.data, each.detach().to("cpu", copy=True), each.grad if each.is_leaf else None
                    if each.is_leaf:
                        each.grad = None

    save([each for table in members for each in table.values() if isinstance(each, torch.Tensor)])
    had_followed = has_followed_weights(model)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        for device in {each.device for each in saved if each.device.type not in ("cpu", "meta")}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.enter_context(
            model.register_forward_pre_hook(lambda _, *given: save(given), with_kwargs=True, prepend=True)
        )
        try:
            yield
        finally:
            for table, before in zip(tables, members, strict=True):
                table.clear()
                table.update(before)
            for each, state in saved.items():
                _put_back(each, *state)
            if not had_followed:
                forget_followed_weights(model)


def _put_back(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if tensor.is_leaf and tensor.shape != memory.shape:
        tensor.data = memory
    is_dense = type(memory) is torch.Tensor and memory.layout is torch.strided and not memory.is_meta
    if is_dense and not torch.equal(tensor.detach().cpu(), values) and 0 not in memory.stride():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)
    if tensor.is_leaf:
        tensor.grad = gradient
