"""Puts the leader's tensors in the place of the follower's, and leaves the autograd graph whole."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from npu_probe.numerics.dtypes import UNITS
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import DEEPEST
from npu_probe.recording.values.readable import is_ordinary
from npu_probe.storage.following import is_followed
from npu_probe.storage.records import Value

Change = Callable[[str, torch.Tensor], torch.Tensor]  # of a tensor, by its path
_NOTHING = contextlib.nullcontext()
_HOLD_NO_TENSORS = (type(None), bool, int, float, str)
Undos = list[Callable[[], None]]


class OtherLayout(Value):
    """A value of the leader that must be laid out as the follower's before it can be taken."""

    __slots__ = ()

    def fitted(self, own: torch.Tensor) -> Value | None:
        raise NotImplementedError


def fitted(value: Value | None, own: torch.Tensor) -> Value | None:
    return value.fitted(own) if isinstance(value, OtherLayout) and is_plain(own) else value


class _Swap(torch.autograd.Function):
    """Gives another tensor's values, and hands the gradient to the first."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, taken: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return taken.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return gradient, None


_swap: Callable[..., torch.Tensor] = _Swap.apply


def swapped(own: torch.Tensor, taken: torch.Tensor | None) -> torch.Tensor:
    """`taken` in the place of `own`, which keeps its values for whoever else holds it."""
    if taken is None:
        return own
    stand_in = _swap(own, [taken]) if own.requires_grad and torch.is_grad_enabled() else taken
    vars(stand_in).update(vars(own))
    return stand_in


def overwrite(recorder: Recorder, own: torch.Tensor, taken: torch.Tensor | None) -> bool:
    """Changes it where it lies, unless it is expanded. Its version stays, since autograd may have saved it."""
    if taken is None or not all(stride or size < 2 for size, stride in zip(own.shape, own.stride(), strict=True)):
        return False
    with _unobserved(own), torch.inference_mode() if own.is_inference() else _NOTHING:
        own.data.copy_(taken)
    recorder.values.write_unrecorded(own, whole=True)  # or the recorder would take it for a stray write
    return True


def _unobserved(own: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    """Copies and comparisons of ordinary tensors need to hide only from dispatch modes, which is far cheaper."""
    return internals.no_dispatch() if is_ordinary(own) and own.is_cpu else internals.unobserved()


def is_rounded(taken: torch.Tensor, own: torch.Tensor, dtype: str) -> bool:
    """Whether each element of the leader's value, which was of this dtype, is the follower's but for rounding."""
    unit = max(UNITS.get(dtype, 0.0), UNITS.get(dtype_name(own), 0.0))
    with internals.unobserved():
        a, b = (each.to(torch.promote_types(own.dtype, torch.float32)) for each in (taken, own))
        floor = float(b.norm()) / math.sqrt(b.numel() or 1) / 8  # elements near zero may underflow
        return bool(((a - b).abs() <= unit * (1.5 * b.abs() + floor)).all())


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype)[len("torch.") :]


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense


def fits(value: Value | None, own: torch.Tensor) -> bool:
    return value is not None and is_plain(own) and is_followed(value, tuple(own.shape), dtype_name(own))


def load_like(value: Value | None, own: torch.Tensor, factor: float = 1.0) -> torch.Tensor | None:
    """The leader's value with the follower's dtype, device and layout. None if it does not fit, or is no different."""
    value = fitted(value, own)
    if value is None or not fits(value, own):
        return None
    with _unobserved(own):
        saved = value.tensor()
        assert saved is not None
        if factor != 1:
            saved = saved.double() * factor
        if saved.is_floating_point() and own.is_floating_point() and _range(saved.dtype) > (most := _range(own.dtype)):
            saved = torch.where(saved.isinf(), saved, saved.clamp(-most, most))  # a mask stays finite
        taken = torch.empty_like(own, requires_grad=False).copy_(saved)
        return None if own.dtype.itemsize > 1 and torch.equal(taken, own) else taken


@functools.cache
def _range(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def changed(item: Any, path: str, change: Change, undos: Undos | None = None, depth: int = 0) -> Any:
    """`item` with each tensor in it changed. Paths are those that `split` gives.

    Lists, dicts and dataclasses keep their identity, because a module may add to them. `undos` puts their members back.
    """
    if isinstance(item, torch.Tensor):
        return change(path, item)
    if depth == DEEPEST or type(item) in _HOLD_NO_TENSORS:
        return item
    if isinstance(item, tuple):
        members = [changed(each, f"{path}.{n}", change, undos, depth + 1) for n, each in enumerate(item)]
        if all(new is old for new, old in zip(members, item, strict=True)):
            return item
        return item._make(members) if hasattr(item, "_make") else type(item)(members)
    get: Any
    put: Any
    if isinstance(item, list | MutableMapping):
        members = list(enumerate(item) if isinstance(item, list) else item.items())
        get, put = item.__getitem__, item.__setitem__
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        members = [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
        get, put = item.__getattribute__, functools.partial(object.__setattr__, item)
    else:
        return item
    for key, old in members:
        if (new := changed(old, f"{path}.{key}", change, undos, depth + 1)) is not old:
            put(key, new)
            if undos is not None:
                undos.append(_undo(get, put, key, old, new))
    return item


def _undo(get: Any, put: Any, key: Any, old: Any, new: Any) -> Callable[[], None]:
    def undo() -> None:
        with contextlib.suppress(LookupError, AttributeError):  # the module has taken it out
            if get(key) is new:
                put(key, old)

    return undo
