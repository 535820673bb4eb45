"""One step of the followed dump, indexed by what a follower knows of its own calls. Tensors stay on disk."""

from collections import defaultdict, deque
from collections.abc import Iterable

import torch

from npu_probe.storage.following import can_be_followed
from npu_probe.storage.format import STAGE
from npu_probe.storage.records import Record, Value


class LeaderStep:
    """The leader's records of one step and rank."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = list(records)
        self.is_of_port = False  # its weights have been given the follower's names
        self._calls: dict[tuple[str, int | None], Record] = {}  # by path and number
        self._in_root: dict[tuple[int | None, str], list[Record]] = defaultdict(list)
        self._draws: dict[Record | None, list[Record]] = defaultdict(list)
        self._backward: dict[Record | None, list[Record]] = defaultdict(list)
        self.weights: dict[str, Value] = {}  # each parameter as the step first read it
        self.updates: deque[Record] = deque()
        for record in self.records:
            if record.kind == "op" and "random" in record.flags and not record.recomputed:
                self._draws[record.parent].append(record)
            if not can_be_followed(record):
                continue
            for value in record.inputs:
                if value.role == "parameter":
                    self.weights.setdefault(value.name or value.path, value)
            if STAGE in record.flags and record.phase != "forward":
                continue
            if record.phase == "optimizer":
                self.updates.append(record)
            elif record.phase == "backward":
                self._backward[record.forward and self._first_call(record.forward)].append(record)
            elif not record.recomputed:
                self._calls[record.module, record.call] = record
                self._in_root[record.root, record.module].append(record)
        self.unvisited = {
            record for record in self._calls.values() if record.parent is None and STAGE not in record.flags
        }

    def call(self, path: str, number: int) -> Record | None:
        record = self._calls.get((path, number))
        self.unvisited.discard(record)
        return record

    def repeated_call(self, path: str, root: int | None, first_input: torch.Tensor | None) -> Record | None:
        """The call that checkpointing repeats. Of several of one module, it is the one with the nearest input."""
        calls = self._in_root.get((root, path), [])
        if len(calls) < 2 or first_input is None:
            return calls[0] if calls else None
        return min(calls, key=lambda call: _apart(call.inputs[0], first_input) if call.inputs else torch.inf)

    def backward_of(self, call: Record) -> list[Record]:
        """Its backward records, one for each pass."""
        return self._backward[call]

    def draws_of(self, call: Record) -> list[Record]:
        """The operators of its own code that drew random numbers."""
        return self._draws.get(call, [])

    def _first_call(self, call: Record) -> Record:
        """With reentrant checkpointing, the backward pass belongs to the repetition of a call."""
        calls = self._in_root.get((call.root, call.module), []) if call.recomputed else []
        given = [value.fingerprint for value in call.inputs]
        return next((c for c in calls if len(calls) == 1 or [v.fingerprint for v in c.inputs] == given), call)


def _apart(value: Value, tensor: torch.Tensor) -> float:
    saved = value.tensor() if value.shape == tensor.shape else None
    return torch.inf if saved is None else float(torch.dist(saved.float(), tensor.float().cpu()))
