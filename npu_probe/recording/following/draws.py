"""Follows random draws, since two devices never draw the same numbers from one seed."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import nn

from npu_probe.numerics.operators import base_name
from npu_probe.recording.following.swaps import OtherLayout, fits, load_like
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.op_facts import facts_of
from npu_probe.storage.records import Record, Value

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_DEVIATIONS = 6  # of the mean: a draw that is further from the follower's own is of another distribution
_MOST_APART = 0.05  # of the probabilities that two draws are given


def generator_state() -> int:
    """Changes whenever a default generator draws."""
    with internals.no_torch_function(), internals.no_dispatch():
        states = [torch.get_rng_state()]
        for backend in (torch.cuda, getattr(torch, "npu", None)):
            if backend is not None and backend.is_initialized():
                states.append(backend.get_rng_state())
        return sum(xxhash.xxh3_64_intdigest(state.numpy().data) for state in states)


def draws_to_follow(module: nn.Module, call: Record, operators: list[Record]) -> list[Record]:
    """The leader's records that show what a call drew. A dropout module's own shows its mask, at every level."""
    if isinstance(module, _DROPOUTS) and module.training and module.p > 0:
        return [call]
    return [] if all("attention" in each.op for each in operators) else operators  # its masks cannot be replaced


class FollowedDraws(internals.TorchDispatchMode):
    """While a module's own code runs, gives each random operator the result of the leader's next.

    The follower draws all the same, so that with equal seeds the generators stay in step.
    """

    def __init__(
        self, draws: list[Record], backward: Record | None, is_own: Callable[[], bool], on_followed: Callable[[], None]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws, self._backward, self._is_own, self._on_followed = deque(draws), backward, is_own, on_followed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and self._is_own()
        name, theirs = base_name(str(func)), self._draws.popleft() if is_draw and self._draws else None
        is_mask = theirs is not None and (theirs.kind == "module" or "dropout" in theirs.op)
        if theirs is None or "attention" in name or not (is_mask or _is_same_draw(theirs, func, args, kwargs or {})):
            return func(*args, **(kwargs or {}))
        with internals.unobserved():  # the leader's record stands for both
            result = func(*args, **(kwargs or {}))
            own = result[1] if name == "native_dropout" else result
            taken = self._kept(theirs, own) if is_mask else _drawn(theirs, own)
            if taken is None:
                return result
            if _is_alike(taken, own):
                own.copy_(taken)
            if name == "native_dropout" and args[1] < 1:
                result[0].copy_(args[0] * own / (1 - args[1]))
        self._on_followed()  # or it differs by more than chance, which the judge is then to blame
        return result

    def _kept(self, dropout: Record, own: Any) -> torch.Tensor | None:
        """The mask, from where the leader's dropout gave zeros. Where it was given zeros, only backward shows it."""
        kept = None
        for record in (dropout, self._backward if dropout.kind == "module" else None):
            result = _saved(record.outputs[0]) if record is not None and record.outputs else None
            if result is not None and (kept is None or kept.shape == result.shape):
                kept = result != 0 if kept is None else kept | (result != 0)
        given = _saved(dropout.inputs[0]) if dropout.inputs else None
        if kept is None or given is None or not isinstance(own, torch.Tensor) or kept.dim() != own.dim():
            return None
        if any(mine not in (1, theirs) for mine, theirs in zip(own.shape, kept.shape, strict=True)):
            return None
        kept, is_shown = (each.int().sum_to_size(own.shape).to(own.device) > 0 for each in (kept, given != 0))
        is_shown |= dropout.kind == "module" and self._backward is not None
        return torch.where(is_shown, kept, own != 0).to(own.dtype)


def _is_same_draw(theirs: Record, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator, its numbers and its probabilities are the leader's. Any other draw is left to the judge."""
    facts, tensors = facts_of(func), {value.path: value for value in theirs.inputs}
    given = dict(zip(facts.argument_names, args, strict=False)) | kwargs
    if base_name(theirs.op) != base_name(facts.name) or _numbers(given) != _numbers(theirs.arguments):
        return False
    if base_name(facts.name).endswith("_like"):
        return True
    read = [(tensors.get(name), own) for name, own in given.items() if name not in facts.overwritten]
    pairs = [(load_like(value, own), own) for value, own in read if isinstance(own, torch.Tensor)]
    with internals.unobserved():
        return all(a is None or torch.dist(a.float(), b.float()) <= _MOST_APART * b.float().norm() for a, b in pairs)


def _numbers(arguments: dict[str, Any]) -> dict[str, str]:
    return {name: f"{number:.6g}" for name, number in arguments.items() if type(number) in (int, float)}


def _saved(value: Value) -> torch.Tensor | None:
    return value.tensor() if value.content.saved or isinstance(value, OtherLayout) else None


def _drawn(theirs: Record, own: Any) -> torch.Tensor | None:
    value = theirs.outputs[0] if theirs.outputs else None
    if not isinstance(own, torch.Tensor) or not fits(value, own):
        return None
    taken = load_like(value, own)
    return own if taken is None else taken


def _is_alike(taken: torch.Tensor, own: torch.Tensor) -> bool:
    """Whether two draws may be of one distribution. Following a wrong dropout rate would hide it."""
    a, b = taken.double(), own.double()
    if a.numel() < 2:
        return True
    spreads = ((x.mean() - y.mean(), (x.var() + y.var()) / x.numel()) for x, y in ((a, b), (a * a, b * b)))
    return all(abs(apart) <= _DEVIATIONS * math.sqrt(variance) for apart, variance in spreads)
