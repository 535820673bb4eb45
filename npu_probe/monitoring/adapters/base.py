"""What the monitor asks of a framework, and what it is told in return."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from npu_probe.storage.format import Shard

Scale = float | torch.Tensor  # a tensor of one element is read later, so that nobody waits for the device


class Part(NamedTuple):
    """What this rank holds of a parameter, or of a tensor shaped like it."""

    parameter: nn.Parameter  # the model's own object, which gives the name
    tensor: torch.Tensor
    shard: Shard | None = None  # None if `tensor` is whole, or a DTensor, which knows its place


class Piece(NamedTuple):
    """A part as the optimizer holds it. All its tensors have one shape."""

    parameter: nn.Parameter
    master: torch.Tensor  # what the optimizer updates: the fp32 copy, or else the parameter
    grad: torch.Tensor | None
    state: Mapping[str, Any]  # `exp_avg`, `exp_avg_sq` and `step`, as far as they exist
    group: Mapping[str, Any]  # `betas`, `eps`, and `step` where the state has none
    shard: Shard | None = None


class Listener(Protocol):
    """It reads each tensor before it returns, and keeps none.

    Lists are passed as functions. They are called only in a step that is recorded, out of sight of autograd and
    dispatch modes, and an exception in one costs records but does not reach the run. A `scale` is the factor by
    which the gradients are still too large.
    """

    def wants(self, quantity: str) -> bool:
        """Whether the configuration asks for it at all."""

    def before_reduction(self, gradients: Callable[[], Iterable[Part]]) -> None:
        """This rank's own gradients, with the loss scale still in them. The step's last reading of each counts."""

    def before_clipping(self, gradients: Callable[[], Iterable[Part]], scale: Scale = 1.0) -> None:
        """Clipping spreads one parameter's NaN or spike to all. Before it, alerts can still tell which one it was."""

    def before_update(self, pieces: Callable[[], Iterable[Piece]], scale: Scale = 1.0) -> None:
        """Once for each piece in a step, in any number of calls. In a skipped step, with the refused gradients."""

    def after_update(self, pieces: Callable[[], Iterable[Piece]]) -> None: ...

    def end_step(self, skipped: bool | torch.Tensor = False, loss_scale: Scale = 1.0) -> None:
        """`loss_scale` is the one that this step's backward ran with. An alert's callback may raise from here."""

    def warn(self, message: str) -> None:
        """Says once, to the user and in the dump, what cannot be recorded."""


class Adapter(ABC):
    """It starts no collective, waits for no device, and changes no bit."""

    def __init__(self, models: Sequence[nn.Module], optimizer: Any) -> None:
        self.models = models
        self.optimizer = optimizer

    @classmethod
    @abstractmethod
    def claim(cls, models: Sequence[nn.Module], optimizer: Any) -> "Adapter | None":
        """An adapter if this is its framework. `models` are as the user holds them: engines and wrappers too."""

    @classmethod
    def outermost(cls, alive: Sequence[object]) -> object | None:
        """For a script that is not edited: the framework's optimizer among all objects of the process, if any."""
        return None

    @abstractmethod
    def modules(self) -> Iterable[tuple[str, nn.Module]]:
        """Each module with its path, without wrappers. Equal paths on two ranks mean the same layer."""

    def at_rest(self) -> Iterable[Piece]:
        """What can be read safely between two steps, for a last look when the monitor closes."""
        return ()

    @abstractmethod
    def install(self, listener: Listener, undo: contextlib.ExitStack) -> None:
        """Begin to tell the listener. Whatever is patched or hooked is given to `undo`."""
