"""`torch.optim`, alone or under DDP and FSDP2, and optimizers that no other adapter knows."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from npu_probe.errors import ConfigError
from npu_probe.monitoring.adapters.base import Adapter, Listener, Part, Piece, Scale
from npu_probe.monitoring.adapters.hooks import around_update, report_accumulated, walk
from npu_probe.recording.naming import class_name, innermost
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import wrap


class PlainAdapter(Adapter):
    """With several optimizers, a step ends when each has updated, or when one updates again."""

    def __init__(self, models: Sequence[nn.Module], optimizers: list[Any]) -> None:
        super().__init__(models, optimizers)
        self._finished: set[int] = set()
        self._clipped: dict[int, tuple[int, int]] = {}  # by parameter: its gradient as clipping left it
        self._updates = 0
        self._skipped: bool | torch.Tensor = False
        self._loss_scale: Scale = 1.0

    @classmethod
    def claim(cls, models: Sequence[nn.Module], optimizer: Any) -> "PlainAdapter":
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not given or not all(callable(getattr(each, "step", None)) and not isinstance(each, type) for each in given):
            raise ConfigError(
                f"`optimizer` cannot be this {type(optimizer).__name__}. Give the optimizer, or a list of them."
            )
        return cls(models, list({id(each): each for each in map(_unwrapped, given)}.values()))

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        counts: Counter[str] = Counter()
        yield from walk(self.models[0])
        for model in self.models[1:]:
            kind = class_name(innermost(model))
            counts[kind] += 1
            yield from walk(model, f"{kind}#{counts[kind]}")

    def install(self, listener: Listener, undo: contextlib.ExitStack) -> None:
        self._listener = listener
        for optimizer in self.optimizer:
            if isinstance(optimizer, Optimizer):
                before, after = (functools.partial(action, optimizer) for action in (self._before, self._after))
                around_update(optimizer, before, after, undo)
            else:
                wrap(optimizer, "step", functools.partial(self._step_unknown, optimizer), undo)
            if hasattr(optimizer, "clip_grad_norm_fused_"):  # torch_npu's fused optimizers clip by themselves
                wrap(optimizer, "clip_grad_norm_fused_", functools.partial(self._clip_fused, optimizer), undo)
        for scaler in _with_subclasses(torch.amp.GradScaler):  # torch_npu's has a `step` of its own
            if "step" in vars(scaler):
                wrap(scaler, "step", self._step_scaled, undo)
        for owner, name in internals.CLIPPING_ENTRIES:
            wrap(owner, name, self._clip, undo)
        if listener.wants("local_grad"):
            self._follow_reductions(undo)
        if any(hasattr(model, "_fsdp_wrapped_module") for model in self.models):
            listener.warn("FSDP1's flat shards are recorded as they are, and cannot be merged. Use `fully_shard`.")

    def _follow_reductions(self, undo: contextlib.ExitStack) -> None:
        sharded = internals.loaded_class("torch.distributed.tensor", "DTensor")
        parameters = [parameter for optimizer in self.optimizer for parameter, _ in self._parameters(optimizer)]
        report_accumulated((each for each in parameters if not isinstance(each, sharded)), self._listener, undo)
        ours = set(map(id, parameters))

        def reduce(original: Callable[..., Any], handles: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
            parts = [Part(handle.sharded_param, grad) for handle, grad in zip(handles, gradients, strict=True)]
            self._listener.before_reduction(lambda: (part for part in parts if id(part.parameter) in ours))
            parts.clear()  # FSDP frees them as soon as it can
            return original(handles, gradients, *args, **kwargs)

        if (home := sys.modules.get(internals.FSDP_REDUCTION[0])) is not None:
            wrap(home, internals.FSDP_REDUCTION[1], reduce, undo)

    def _parameters(self, optimizer: Any) -> Iterator[tuple[nn.Parameter, dict[str, Any]]]:
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else None
        for group in groups or [{"params": nn.ModuleList(self.models).parameters()}]:
            yield from ((parameter, group) for parameter in group["params"] if parameter.requires_grad)

    def _pieces(self, optimizer: Any) -> Iterator[Piece]:
        states: Any = optimizer.state if isinstance(optimizer, Optimizer) else {}
        for parameter, group in self._parameters(optimizer):
            yield Piece(parameter, parameter, parameter.grad, states.get(parameter, {}), group)

    def _before(self, optimizer: Any) -> None:
        if id(optimizer) in self._finished:
            self._end_step()
        # A fused optimizer is called with scaled gradients, also after an overflow.
        scale = getattr(optimizer, "grad_scale", None)
        self._listener.before_update(lambda: self._pieces(optimizer), scale if isinstance(scale, torch.Tensor) else 1.0)

    def _after(self, optimizer: Any) -> None:
        self._listener.after_update(lambda: self._pieces(optimizer))
        is_known = type(optimizer).__module__.startswith("torch.optim.")
        if not is_known and not any("exp_avg" in piece.state for piece in self._pieces(optimizer)):
            kind = type(optimizer).__name__
            self._listener.warn(f"The state of {kind} is not known, so only gradients and parameters are recorded.")
        overflow = getattr(optimizer, "found_inf", None)
        self._finish(optimizer, overflow if isinstance(overflow, torch.Tensor) else False)

    def _finish(self, optimizer: Any, skipped: bool | torch.Tensor) -> None:
        self._updates += 1
        self._finished.add(id(optimizer))
        if isinstance(skipped, torch.Tensor) and isinstance(self._skipped, torch.Tensor):
            with internals.unobserved():
                skipped = skipped + self._skipped
        if skipped is not False and self._skipped is not True:
            self._skipped = skipped
        if len(self._finished) == len(self.optimizer):
            self._end_step()

    def _end_step(self) -> None:
        skipped, self._skipped = self._skipped, False
        self._finished.clear()
        self._clipped.clear()
        self._listener.end_step(skipped, self._loss_scale)

    def _step_unknown(self, optimizer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._before(optimizer)
        result = original(*args, **kwargs)
        self._after(optimizer)
        return result

    def _step_scaled(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        inner, updates = _unwrapped(optimizer), self._updates
        if not scaler.is_enabled() or not any(inner is each for each in self.optimizer):
            return original(scaler, optimizer, *args, **kwargs)
        scale = internals.loss_scale(scaler)
        self._loss_scale = 1.0 if scale is None else scale
        result = original(scaler, optimizer, *args, **kwargs)
        if self._updates == updates:
            self._before(inner)
            self._finish(inner, skipped=True)
        return result

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        finished = (each for each in self.optimizer if id(each) in self._finished)
        updated = {id(parameter) for optimizer in finished for parameter, _ in self._parameters(optimizer)}
        if not updated.isdisjoint(map(id, parameters)):
            self._end_step()

        def gradients() -> Iterator[Part]:
            ours = {id(parameter) for optimizer in self.optimizer for parameter, _ in self._parameters(optimizer)}
            fresh = (each for each in parameters if id(each) in ours and self._clipped.get(id(each)) != _stamp(each))
            return (Part(each, each.grad) for each in fresh if each.grad is not None)

        self._listener.before_clipping(gradients)
        result = original(parameters, *args, **kwargs)
        self._clipped |= {id(each): _stamp(each) for each in parameters}  # a second call would show them clipped
        return result

    def _clip_fused(self, optimizer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._clip(lambda _: original(*args, **kwargs), [each for each, _ in self._parameters(optimizer)])

    def at_rest(self) -> Iterator[Piece]:
        """Under a loss scaler, gradients that no update has taken may overflow and be healthy."""
        is_scaled = isinstance(self._loss_scale, torch.Tensor)
        pieces = (piece for optimizer in self.optimizer for piece in self._pieces(optimizer))
        return (piece._replace(grad=None) if is_scaled else piece for piece in pieces)


def _stamp(parameter: torch.Tensor) -> tuple[int, int]:
    return id(parameter.grad), 0 if parameter.grad is None else internals.version(parameter.grad)


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning hand out wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        if getattr(optimizer, "param_groups", None) is not inner.param_groups:
            break
        optimizer = inner
    return optimizer


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
