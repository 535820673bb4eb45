"""Matches the collectives of different ranks by their group and their number in it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.numerics.operators import base_name
from npu_probe.storage.format import Collective
from npu_probe.storage.records import Record

_SAME_SHAPE = ("allreduce", "all_reduce", "broadcast", "reduce")  # for the others, sizes may differ by design


def _signature(record: Record) -> str:
    name = base_name(record.op)
    if name in ("send", "recv", "isend", "irecv"):
        name = "transfer"
    elif not name.startswith(_SAME_SHAPE):
        return name
    # An uneven reduce-scatter gives each rank a part of its own size.
    alike = [value for value in record.inputs if not (name.endswith("_uneven") and value.written)]
    tensors = ", ".join(f"{value.content.size} {value.dtype}" for value in alike)
    reduction = record.arguments.get("reduce_op")
    return f"{name} of {tensors}" + (f" by {reduction}" if reduction else "")


class CollectiveMatcher:
    """Finds collectives that differ between ranks. It keeps one only until every rank of its group has shown it."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.culprits: list[Culprit] = []
        self.checked = 0
        self._ranks = set(ranks)
        self._waiting: dict[Collective, dict[int, Culprit]] = {}
        self._broken: set[str] = set()  # after one mismatch, the later numbers of a group mean nothing

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            key = record.collective
            if key is None or len(members := self._ranks & set(key.ranks)) < 2 or "any->" in key.group:
                continue
            calls = self._waiting.setdefault(key, {})
            calls[record.rank] = culprit_at(record, "collective", _signature(record))
            if calls.keys() == members:
                self.checked += 1
                first, *others = self._waiting.pop(key).values()
                if odd := next((other for other in others if other.detail != first.detail), None):
                    self._report(
                        key, odd, f"is {odd.detail} on rank {odd.rank}, and {first.detail} on rank {first.rank}"
                    )

    def finish(self) -> None:
        for key, calls in self._waiting.items():
            call = next(iter(calls.values()))
            absent = ", ".join(map(str, sorted(self._ranks & set(key.ranks) - calls.keys())))
            self._report(key, call, f"is {call.detail} on rank {call.rank}, and rank {absent} never calls it")

    def _report(self, key: Collective, call: Culprit, problem: str) -> None:
        if key.group not in self._broken:
            self._broken.add(key.group)
            self.culprits.append(replace(call, detail=f"Collective {key.sequence} of group {key.group} {problem}."))
