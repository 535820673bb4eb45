"""Gives one call of the follower the leader's inputs, and its caller the leader's results.

A tensor is overwritten where it lies, which keeps its identity, its views and its place in the autograd graph. That is
wrong for memory that holds an earlier value: the two runs need not alias alike, and the result of a follower's
`Identity` is the residual stream itself. Such a tensor gets a stand-in, as do the user's own data.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from npu_probe.recording.following import swaps
from npu_probe.recording.following.follower import Follower
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.storage.records import Record, Value

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_CONSTANT = -1  # in place of a version: the memory of a parameter or buffer
# The memory that has crossed an edge, with its version then.
Crossed = weakref.WeakKeyDictionary[torch.UntypedStorage, int]


class FollowedCall:
    """One call of the follower, beside the leader's record of it."""

    def __init__(self, recorder: Recorder, follower: Follower, crossed: Crossed, theirs: Record) -> None:
        self._recorder, self._follower, self._crossed, self._theirs = recorder, follower, crossed, theirs
        self._inputs = {value.path: value for value in theirs.inputs if value.role not in ("parameter", "buffer")}
        self._outputs = {value.path: value for value in theirs.outputs}
        self._given: dict[tuple[int, object], torch.Tensor] = {}  # by the tensor's id and the leader's value
        self._written: dict[str, torch.Tensor] = {}  # the inputs that the leader's call changed in place
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}  # by id: own, stand-in, its version

    @contextlib.contextmanager
    def inputs(
        self, module: nn.Module, names: tuple[str, ...], args: tuple[Any, ...], kwargs: Any
    ) -> Iterator[_Arguments]:
        """The arguments to call the module with. `names` are those of the positional ones."""
        undos: swaps.Undos = []
        with self._recorder.guarded(f"following the inputs of module {self._theirs.module!r}"):
            for tensor in (each for table in internals.own_tensors(module) for each in table.values()):
                if tensor is not None and swaps.is_plain(tensor):
                    self._crossed[tensor.untyped_storage()] = _CONSTANT
            names = (*names, *map(str, range(len(names), len(args))))
            args = tuple(swaps.changed(each, name, self._input, undos) for name, each in zip(names, args, strict=False))
            kwargs = {name: swaps.changed(each, name, self._input, undos) for name, each in kwargs.items()}
        try:
            yield args, kwargs
        finally:
            for undo in undos:
                undo()

    def results(self, module: nn.Module, result: Any) -> Any:
        """Takes what the leader's call changed in place too."""
        for key, (own, stand_in, version) in self._stand_ins.copy().items():
            if internals.version(stand_in) != version:  # the leader's kernel wrote there unseen, or elsewhere
                self._overwrite(own, stand_in)
                del self._stand_ins[key]
        buffers = internals.own_tensors(module)[1]
        for value in self._theirs.outputs:
            changed = buffers.get(value.path) if value.role == "buffer" else self._written.get(value.path)
            if value.written and changed is not None:
                self._overwrite(changed, swaps.load_like(value, changed))
        return swaps.changed(result, "output", self._result)

    def _input(self, path: str, own: torch.Tensor) -> torch.Tensor:
        value = self._inputs.get(path)
        key = id(own), value and value.content  # a tensor that is given twice stays one, if the leader's was one
        if value is not None and value.written:
            self._written[path] = own
        if key not in self._given:
            given = self._given[key] = self._take(value, own, is_users=self._theirs.parent is None)
            if given is not own:
                self._stand_ins[id(given)] = own, given, internals.version(given)
        return self._given[key]

    def _result(self, path: str, own: torch.Tensor) -> torch.Tensor:
        value = self._outputs.get(path)
        own = self._stand_ins[id(own)][0] if id(own) in self._stand_ins else own
        if value is not None and (id(own), value.content) in self._given:  # both runs hand an input back
            return own
        return self._take(value, own, is_users=False)

    def _take(self, value: Value | None, own: torch.Tensor, is_users: bool) -> torch.Tensor:
        if not swaps.is_plain(own):
            return own
        value = swaps.fitted(value, own)
        if value is not None and value.shape != own.shape:
            shapes = f"{list(own.shape)}, and {list(value.shape)} in the followed dump"
            where = f"`{value.path}` of {self._theirs.module or 'the model'}"
            self._follower.say("shape", f"{where} has the shape {shapes}. Values of other shapes are not followed.")
        storage, version, taken = own.untyped_storage(), internals.version(own), self._follower.load(value, own)
        crossed = self._crossed.get(storage)
        if crossed != _CONSTANT:
            self._crossed[storage] = version
        if value is None or taken is None:
            return own
        is_own = crossed not in (version, _CONSTANT) and not is_users
        if (is_own or value.written or any(own is each for each in self._written.values())) and self._overwrite(
            own, taken
        ):
            return own
        if crossed == _CONSTANT and swaps.is_rounded(taken, own, value.dtype):  # the caller may write to it
            return own
        stand_in = swaps.swapped(own, taken)
        self._crossed[stand_in.untyped_storage()] = internals.version(stand_in)
        return stand_in

    def _overwrite(self, own: torch.Tensor, taken: torch.Tensor | None) -> bool:
        return swaps.overwrite(self._recorder, own, taken)
