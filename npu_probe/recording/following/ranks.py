"""Follows all ranks of a job from one process. Each value is merged when the follower has its own to show the shape."""

import torch

from npu_probe.layouts.ranks.assembly import Assembler
from npu_probe.layouts.ranks.calls import merge_step
from npu_probe.layouts.ranks.scattered import Scattered
from npu_probe.recording.following.swaps import OtherLayout, dtype_name
from npu_probe.recording.shims import internals
from npu_probe.storage.format import ValueLine
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import Summary


class _InParts(OtherLayout):
    """A value of the leader that its ranks hold in parts. `compare` merges it by the same rule."""

    __slots__ = ("_assembler",)

    def __init__(self, value: Value, assembler: Assembler) -> None:
        super().__init__(value.path, value.content, value.role, value.written)
        self._assembler = assembler

    def fitted(self, own: torch.Tensor) -> Value | None:
        with internals.unobserved():
            summary = summarize(own.detach().resolve_conj().resolve_neg().cpu())
        assert isinstance(summary, Summary)
        guide = Content(ValueLine(-1, tuple(own.shape), dtype_name(own), "cpu", summary=summary), self.content.store)
        return Value(self.path, self._assembler.pair(self.content, guide)[0], self.role, self.written)

    def tensor(self) -> torch.Tensor | None:
        """As far as it merges by itself, which is enough for a dropout mask of a split batch."""
        return Value(self.path, self._assembler.afresh().alone(self.content), self.role, self.written).tensor()


def merged_records(run: Run, step: int) -> list[Record]:
    records, assembler = merge_step(run, step).records, Assembler()
    for record in records:
        record.inputs, record.outputs = (
            [_InParts(value, assembler) if isinstance(value.content, Scattered) else value for value in side]
            for side in (record.inputs, record.outputs)
        )
    return records
