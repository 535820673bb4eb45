"""Finds the values that enter and leave a stage, from the operators that run in it."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from npu_probe.recording.shims import internals
from npu_probe.recording.values.memory import Geometry, Known, Memories, Memory, geometry_of
from npu_probe.recording.values.readable import has_storage


@dataclass
class _Made:
    tensor: "weakref.ref[torch.Tensor]"
    memory: Memory
    is_used: bool = False


class Edges:
    """It keeps no tensor alive, so what the stage made and nothing holds any more has not left it."""

    def __init__(self, memories: Memories, read: Callable[[torch.Tensor], Known]) -> None:
        self.inputs: dict[tuple[Memory, Geometry], Known] = {}
        self._memories = memories
        self._read = read
        self._own: set[Memory] = set()
        self._written: set[Memory] = set()
        self._made: dict[int, _Made] = {}  # by `id`, in the order of their making

    def note_reads(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(has_storage, tensors):
            memory, made = self._memories.of(tensor.untyped_storage()), self._made.get(id(tensor))
            if made is not None and made.tensor() is tensor:
                made.is_used = True
            elif memory not in self._own and (key := (memory, geometry_of(tensor))) not in self.inputs:
                self.inputs[key] = self._read(tensor)

    def note_results(self, tensors: Iterable[torch.Tensor], are_new: bool, are_detached: bool) -> None:
        """Unless `are_new`, they are views. Autograd itself detaches the results that it keeps for backward."""
        for tensor in filter(has_storage, tensors):
            memory = self._memories.of(tensor.untyped_storage())
            if are_new:
                self._own.add(memory)
            self._note(tensor, memory)
            self._made[id(tensor)].is_used = are_detached

    def note_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        """A write through a view that is soon gone, as in `out[:2] = x`, changes its base."""
        for tensor in filter(has_storage, tensors):
            memory = self._memories.of(tensor.untyped_storage())
            base, own = internals.view_base(tensor), self._made.get(id(tensor))
            self._note(base if base is not None and own is not None else tensor, memory)
            self._written.add(memory)

    def _note(self, tensor: torch.Tensor, memory: Memory) -> None:
        self._made.pop(id(tensor), None)
        self._made[id(tensor)] = _Made(weakref.ref(tensor), memory)

    def has_filled(self, tensor: torch.Tensor) -> bool:
        """Whether the stage has computed what it holds, and not just taken a view of something older."""
        return self._memories.of(tensor.untyped_storage()) in self._own | self._written

    def outputs(self) -> list[tuple[str, torch.Tensor]]:
        """`inner` is one that the stage has used itself. It may be alive only because backward needs it."""
        alive = [(made, tensor) for made in self._made.values() if (tensor := made.tensor()) is not None]
        final = {made.memory for made, _ in alive if not made.is_used}
        inner = (self._own | self._written) - final
        kept = {
            (made.memory, geometry_of(tensor)): (made, tensor)
            for made, tensor in alive
            if not made.is_used or made.memory in inner
        }.values()
        return [(f"{'inner' if made.is_used else 'output'}.{n}", tensor) for n, (made, tensor) in enumerate(kept)]
