"""Megatron-Core's optimizers. Only instances are wrapped, so methods that MindSpeed has replaced are followed too."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from npu_probe.errors import ConfigError, warn
from npu_probe.monitoring.adapters import megatron_state as state
from npu_probe.monitoring.adapters.base import Adapter, Listener, Part, Piece, Scale
from npu_probe.monitoring.adapters.megatron_layout import Slices, descends_from, named_modules
from npu_probe.recording.shims.patches import wrap

_OPTIMIZER = "MegatronOptimizer"


class MegatronAdapter(Adapter):
    def __init__(self, models: Sequence[nn.Module], optimizer: Any) -> None:
        super().__init__(state.own_chunks(models, optimizer), optimizer)
        self._modules = list(named_modules(self.models))
        self._slices = Slices(self._modules)
        self._members = state.members(optimizer)
        # In the step that is under way: the members that have yet to update, and those that have yet to clip.
        self._waiting: list[Any] = []
        self._unclipped: list[Any] = []

    @classmethod
    def claim(cls, models: Sequence[nn.Module], optimizer: Any) -> "MegatronAdapter | None":
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        if not any(descends_from(type(each), _OPTIMIZER) for each in given):
            return None
        if len(given) > 1:
            raise ConfigError(
                "A monitor follows one Megatron optimizer. Give a ChainedOptimizer, or use a monitor each."
            )
        return cls(models, given[0])

    @classmethod
    def outermost(cls, alive: Sequence[object]) -> object | None:
        kinds = {id(kind): kind for kind in map(type, alive)}
        ours = {key for key, kind in kinds.items() if descends_from(kind, _OPTIMIZER)}
        found = [each for each in alive if id(type(each)) in ours]
        chained = {id(member) for each in found for member in getattr(each, "chained_optimizers", ())}
        found = [each for each in found if id(each) not in chained]
        if len(found) > 1:
            warn(f"Of {len(found)} Megatron optimizers, only the largest is monitored. Call `monitor` to choose.")
        return max(found, key=lambda each: sum(p.numel() for p in state.trained(each)), default=None)

    def modules(self) -> Iterable[tuple[str, nn.Module]]:
        return self._modules

    def install(self, listener: Listener, undo: contextlib.ExitStack) -> None:
        self._listener = listener
        self._follow_buckets(undo)
        if unknown := [member for member in self._members if not state.is_known(member)]:
            listener.warn(
                f"The layout of the optimizer {type(unknown[0]).__name__} is unknown, so its state is not recorded: "
                "only parameters, and gradients from before clipping unless they are scattered over ranks."
            )
            wrap(self.optimizer, "step", self._unknown_step, undo)
            return
        wrap(self.optimizer, "step", self._step, undo)
        for member in self._members:
            # The inner step, because MindSpeed may keep the masters in another form before and after it.
            wrap(member.optimizer, "step", functools.partial(self._update, member), undo)
            # A chain clips without its members' `clip_grad_norm`, and a fork's `step` may skip `prepare_grads`.
            for name, around in (("prepare_grads", self._prepare), ("clip_grad_norm", self._clip)):
                if hasattr(member, name):
                    wrap(member, name, functools.partial(around, member), undo)

    def _step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss_scale = self._loss_scale()  # the step changes it
        self._waiting = list(self._members)
        self._unclipped = [each for each in self._members if getattr(getattr(each, "config", None), "clip_grad", 0)]
        try:
            result = original(*args, **kwargs)
        finally:
            unseen, self._waiting, self._unclipped = self._waiting, [], []
        for member in unseen:
            self._listener.before_update(functools.partial(self._pieces, member))
            if not _is_skipped(result):
                kind = type(member).__name__
                self._listener.warn(f"{kind} updates without its inner `step`, so gradients are read after the update.")
                self._listener.after_update(functools.partial(self._pieces, member))
        self._listener.end_step(_is_skipped(result), loss_scale)
        return result

    def _prepare(self, member: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It brings the gradients to the masters and divides the loss scale out. Clipping comes next."""
        result = original(*args, **kwargs)
        self._before_clipping(member)
        return result

    def _clip(self, member: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._before_clipping(member)
        return original(*args, **kwargs)

    def _before_clipping(self, member: Any) -> None:
        if member in self._unclipped:
            self._unclipped.remove(member)
            self._listener.before_clipping(lambda: _gradients(self._pieces(member)))

    def _update(self, member: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if member not in self._waiting:  # loading a checkpoint takes an empty step, to allocate the state
            return original(*args, **kwargs)
        self._waiting.remove(member)
        self._listener.before_update(lambda: self._pieces(member))
        result = original(*args, **kwargs)
        self._listener.after_update(lambda: self._pieces(member))
        return result

    def _unknown_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def pieces() -> Iterator[Piece]:
            # After a reduce-scatter, only an unknown range of `main_grad` holds the sum.
            is_scattered = getattr(getattr(self.optimizer, "config", None), "use_distributed_optimizer", False)
            for piece in self._in_model(each for each in self._slices if each.requires_grad):
                yield piece._replace(grad=None) if is_scattered else piece

        loss_scale = self._loss_scale()
        self._listener.before_update(pieces, loss_scale)
        result = original(*args, **kwargs)
        if not _is_skipped(result):
            self._listener.after_update(pieces)
        self._listener.end_step(_is_skipped(result), loss_scale)
        return result

    def _loss_scale(self) -> Scale:
        scalers = (getattr(member, "grad_scaler", None) for member in self._members)
        return next((getattr(scaler, "scale", 1.0) for scaler in scalers if scaler is not None), 1.0)

    def _pieces(self, member: Any) -> Iterator[Piece]:
        return (self._slices.placed(piece, start) for piece, start in state.pieces(member, self._listener.warn))

    def _in_model(self, parameters: Iterable[nn.Parameter]) -> Iterator[Piece]:
        for parameter in parameters:
            grad = state.gradient(parameter, ("main_grad", "grad"), self._listener.warn)
            yield self._slices.placed(Piece(parameter, parameter, grad, {}, {}))

    def _follow_buckets(self, undo: contextlib.ExitStack) -> None:
        """With overlap or without, each reduction begins in the `start_grad_sync` of a group of buckets."""
        groups = [
            group
            for chunk in self.models
            for name in ("bucket_groups", "expert_parallel_bucket_groups")
            for group in getattr(chunk, name, ())
            if hasattr(group, "start_grad_sync")
        ]
        for group in groups:
            if self._listener.wants("local_grad"):
                wrap(group, "start_grad_sync", functools.partial(self._reduce, group), undo)
            if hasattr(group, "check_grads"):
                wrap(group, "check_grads", functools.partial(self._check, group), undo)
        if self._listener.wants("local_grad") and not groups:
            self._listener.warn("local_grad is not recorded: give the chunks in Megatron's DistributedDataParallel.")

    def _reduce(self, group: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if getattr(group, "grad_reduce_handle", None) is None:  # in the first step it may be called a second time
            self._listener.before_reduction(lambda: _gradients(self._in_model(group.params)))
        return original(*args, **kwargs)

    def _check(self, group: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`check_for_nan_in_grad` stops the run before the optimizer is called, and names only a bucket."""
        try:
            return original(*args, **kwargs)
        except RuntimeError:
            self._listener.before_update(lambda: self._in_model(group.params), self._loss_scale())
            self._listener.end_step(True, self._loss_scale())
            raise


def _gradients(pieces: Iterable[Piece]) -> Iterator[Part]:
    return (Part(piece.parameter, piece.grad, piece.shard) for piece in pieces if piece.grad is not None)


def _is_skipped(result: Any) -> bool:
    """`step` returns whether it updated, the gradients' norm, and how many of them are zero."""
    return isinstance(result, tuple) and len(result) > 0 and result[0] is False
