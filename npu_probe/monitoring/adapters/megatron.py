"""Megatron-Core's optimizers. Only instances are wrapped, so methods that MindSpeed has replaced are followed too."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from npu_probe.monitoring.adapters.base import Adapter, Listener, Part, Piece
from npu_probe.monitoring.adapters.hooks import wrap
from npu_probe.monitoring.adapters.megatron_layout import Slice, is_a, named_modules

_OPTIMIZER = "optimizer.optimizer.MegatronOptimizer"
# Attributes that list the model's parameters, each with one that lists what the optimizer updates in their place.
_STAND_INS = (
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
)


class MegatronAdapter(Adapter):
    def __init__(self, models: Sequence[nn.Module], optimizer: Any) -> None:
        super().__init__(models, optimizer)
        self._modules = list(named_modules(models))
        self._slices = {
            parameter: Slice.of(parameter, module, path)
            for path, module in reversed(self._modules)
            for parameter in module.parameters(recurse=False)
        }
        self._members = [member for member in _members(optimizer) if not getattr(member, "is_stub_optimizer", False)]
        self._waiting: list[Any] = []  # the members that have yet to update, in the step that is under way

    @classmethod
    def claim(cls, models: Sequence[nn.Module], optimizer: Any) -> "MegatronAdapter | None":
        return cls(models, optimizer) if is_a(optimizer, _OPTIMIZER) else None

    @classmethod
    def outermost(cls, alive: Sequence[object]) -> object | None:
        found = [each for each in alive if is_a(each, _OPTIMIZER)]
        chained = {id(member) for each in found for member in getattr(each, "chained_optimizers", ())}
        return next((each for each in found if id(each) not in chained), None)

    def modules(self) -> Iterable[tuple[str, nn.Module]]:
        return self._modules

    def install(self, listener: Listener, undo: contextlib.ExitStack) -> None:
        self._listener = listener
        if listener.wants("local_grad"):
            self._follow_reduction(undo)
        if unknown := [member for member in self._members if not _is_known(member)]:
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
            if hasattr(member, "prepare_grads"):
                wrap(member, "prepare_grads", functools.partial(self._prepare, member), undo)

    def _step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss_scale = self._loss_scale()  # the step changes it
        self._waiting = list(self._members)
        try:
            result = original(*args, **kwargs)
        finally:
            refused, self._waiting = self._waiting, []
        for member in refused:
            self._listener.before_update(functools.partial(self._pieces, member))
        self._listener.end_step(_is_skipped(result), loss_scale)
        return result

    def _prepare(self, member: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It brings the gradients to the masters and divides the loss scale out. Clipping comes next."""
        result = original(*args, **kwargs)
        if member in self._waiting and getattr(getattr(member, "config", None), "clip_grad", 0):
            self._listener.before_clipping(
                lambda: [Part(p.parameter, p.grad, p.shard) for p in self._pieces(member) if p.grad is not None]
            )
        return result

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
            for parameter in self._slices:
                if parameter.requires_grad:
                    grad = None if is_scattered else getattr(parameter, "main_grad", parameter.grad)
                    yield self._placed(Piece(parameter, parameter, grad, {}, {}))

        loss_scale = self._loss_scale()
        self._listener.before_update(pieces, loss_scale)
        result = original(*args, **kwargs)
        if not _is_skipped(result):
            self._listener.after_update(pieces)
        self._listener.end_step(_is_skipped(result), loss_scale)
        return result

    def _loss_scale(self) -> Any:
        scalers = (getattr(member, "grad_scaler", None) for member in _members(self.optimizer))
        return next((getattr(scaler, "scale", 1.0) for scaler in scalers if scaler is not None), 1.0)

    def _pieces(self, member: Any) -> Iterator[Piece]:
        inner, parameters = member.optimizer, _stood_in_for(member)
        for group in inner.param_groups:
            for master in group["params"]:
                parameter = parameters.get(master, master)
                if parameter not in self._slices:
                    continue
                start = 0
                if hasattr(member, "model_float16_groups"):
                    start = member._get_model_param_range_map(parameter)["param"].start
                grad = getattr(master, "decoupled_grad", master.grad)
                state = inner.state.get(master, {})
                if hasattr(inner, "get_unscaled_state"):
                    state = self._without_scaled(state)
                yield self._placed(Piece(parameter, master, grad, state, group), start)

    def _without_scaled(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Transformer Engine keeps moments of fewer bits multiplied by a scale of its own."""
        scaled = [key for key, each in state.items() if getattr(each, "dtype", None) in (torch.float16, torch.uint8)]
        if scaled:
            self._listener.warn("Optimizer state that is kept in fp16 or fp8 is not recorded.")
        return {key: each for key, each in state.items() if key not in scaled}

    def _placed(self, piece: Piece, start: int = 0) -> Piece:
        shape, shard = self._slices[piece.parameter].place(start, piece.master.numel())
        if shape == piece.master.shape:
            return piece._replace(shard=shard)

        def shaped(each: Any) -> Any:
            is_alike = isinstance(each, torch.Tensor) and each.shape == piece.master.shape
            return each.reshape(shape) if is_alike else each

        state = {key: shaped(each) for key, each in piece.state.items()}
        return Piece(piece.parameter, shaped(piece.master), shaped(piece.grad), state, piece.group, shard)

    def _follow_reduction(self, undo: contextlib.ExitStack) -> None:
        """With overlap or without, each reduction begins in the `start_grad_sync` of a group of buckets."""
        groups = [
            group
            for chunk in self.models
            for name in ("bucket_groups", "expert_parallel_bucket_groups")
            for group in getattr(chunk, name, ())
        ]
        for group in groups:
            wrap(group, "start_grad_sync", functools.partial(self._reduce, group), undo)
        if not groups:
            self._listener.warn("local_grad is not recorded: it needs the chunks in Megatron's DistributedDataParallel.")

    def _reduce(self, group: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def parts() -> Iterator[Part]:
            for parameter in self._slices.keys() & group.params:
                shape, shard = self._slices[parameter].place()
                yield Part(parameter, parameter.main_grad.reshape(shape), shard)

        if getattr(group, "grad_reduce_handle", None) is None:  # in the first step it may be called a second time
            self._listener.before_reduction(parts)
        return original(*args, **kwargs)


def _members(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [member for each in chained for member in _members(each)]


def _stood_in_for(member: Any) -> dict[torch.Tensor, Any]:
    return {
        master: parameter
        for names in _STAND_INS
        for groups in zip(*(getattr(member, name, ()) for name in names), strict=False)
        for parameter, master in zip(*groups, strict=False)
    }


def _is_known(member: Any) -> bool:
    """Whether each tensor that it updates is a parameter, or can be traced to one."""
    groups, parameters = getattr(getattr(member, "optimizer", None), "param_groups", None), _stood_in_for(member)
    if groups is None or (hasattr(member, "model_float16_groups") and not hasattr(member, "_get_model_param_range_map")):
        return False
    return all(isinstance(each, nn.Parameter) or each in parameters for group in groups for each in group["params"])


def _is_skipped(result: Any) -> bool:
    """`step` returns whether it updated, the gradients' norm, and how many of them are zero."""
    return isinstance(result, tuple) and result[:1] == (False,)
