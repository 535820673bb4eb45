"""Keeps the follower's parameters at the leader's, so that a late step is judged as sharply as the first."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from npu_probe.errors import warn
from npu_probe.numerics.dtypes import UNITS
from npu_probe.recording.following.follower import Follower
from npu_probe.recording.following.swaps import dtype_name, is_rounded, load_like
from npu_probe.recording.naming import innermost
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.storage.format import GRAD_SCALE
from npu_probe.storage.records import Record, Value


class FollowedWeights:
    """Takes the leader's weights where they differ by rounding alone, and after each update, which is judged."""

    def __init__(self, recorder: Recorder, follower: Follower) -> None:
        self._recorder, self._follower = recorder, follower
        self._models: dict[nn.Module, None] = {}
        self._seen: set[str] = set()
        self._taken: dict[str, tuple[int, Any]] = {}  # how often, and the sum of the differences
        self._updating: dict[Optimizer, tuple[Record, dict[str | None, torch.Tensor]]] = {}

    def install(self) -> Callable[[], None]:
        """Call it after the recorder's own hooks are in place, which must see the follower's own values."""
        undo = contextlib.ExitStack()
        undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_update).remove)
        undo.callback(self._models.clear)
        return undo.close

    def take(self, model: nn.Module) -> None:
        """Before a step's first call of a model. A larger difference stays, and is the judge's to find."""
        self._models[model] = None
        weights = self._follower.leader().weights
        for own, role, name in self._recorder.names.constants(innermost(model)):
            value = weights.get(name) if role == "parameter" else None
            taken = load_like(value, own) if own.is_floating_point() else None
            if (
                value
                and taken is not None
                and is_rounded(taken, own, value.dtype)
                and self._is_random(name, value, taken, own)
            ):
                self._put(own, taken)
            self._seen.add(name)

    def _is_random(self, name: str, value: Value, taken: torch.Tensor, own: torch.Tensor) -> bool:
        """Whether the differences so far add up as roundings do. Those of a change that one run lacks grow faster.

        Only weights that change outside an optimizer, such as a moving average, differ after the first step.
        """
        if name not in self._seen:
            return True
        count, total = self._taken.get(name, (0, 0.0))
        with internals.unobserved():
            total = total + taken.float() - own.float()
            unit = max(UNITS.get(value.dtype, 0.0), UNITS.get(dtype_name(own), 0.0))
            is_random = float(torch.norm(total)) <= unit * float(own.float().norm()) * (1 + math.sqrt(count + 1))
        self._taken[name] = count + 1, total
        return is_random

    @internals.hide_from_dynamo(callees_too=True)
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        recorder = self._recorder
        if not recorder.wants("optimizer", recorder.root) or internals.is_inner_update(optimizer):
            return
        with recorder.guarded("following an update"):
            if not (updates := self._follower.leader().updates):
                return
            record, groups = updates.popleft(), optimizer.param_groups
            parameters = {recorder.values.name_of(own): own for group in groups for own in group["params"]}
            self._updating[optimizer] = record, parameters
            given = {value.path: value for value in record.inputs}
            if GRAD_SCALE in given or vars(optimizer).get("grad_scale") is not None:  # they still hold a loss scale
                return
            for name, own in parameters.items():
                if own.grad is not None and (taken := load_like(given.get(f"{name}.grad"), own.grad)) is not None:
                    with internals.unobserved():
                        own.grad.copy_(taken)

    @internals.hide_from_dynamo(callees_too=True)
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._updating and not internals.is_inner_update(optimizer):
            record, parameters = self._updating.pop(optimizer)
            with self._recorder.guarded("following an update"):
                for value in record.outputs:
                    if value.path in parameters and (taken := load_like(value, parameters[value.path])) is not None:
                        self._put(parameters[value.path], taken)

    def _put(self, own: torch.Tensor, taken: torch.Tensor) -> None:
        with internals.unobserved():
            own.copy_(taken)
        for model in self._models:
            if not has_followed_weights(model):
                model.register_state_dict_pre_hook(_warn_of_saving)


def has_followed_weights(model: nn.Module) -> bool:
    return _warn_of_saving in internals.state_dict_hooks(model).values()


def forget_followed_weights(model: nn.Module) -> None:
    """For a model that has got its own weights back."""
    hooks = internals.state_dict_hooks(model)
    for key in [key for key, hook in hooks.items() if hook is _warn_of_saving]:
        del hooks[key]


def _warn_of_saving(*_: Any) -> None:
    warn("This model has followed another run and taken over its weights. What you save is not what it would have had.")
