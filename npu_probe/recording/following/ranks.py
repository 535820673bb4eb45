"""Follows all ranks of a job from one process. Each value is merged when the follower has its own to show the shape."""

import torch

from npu_probe.layouts.ranks.assembly import Assembler
from npu_probe.layouts.ranks.micro_batches import micro_batches, one_by_one
from npu_probe.layouts.ranks.scattered import Scattered
from npu_probe.layouts.ranks.steps import merge_step
from npu_probe.recording.following.swaps import OtherLayout, dtype_name
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors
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


def takes_micro_batches(records: list[Record], given: Tensors) -> bool:
    """Whether the follower's model is given as much as one rank was, so that it works off the ranks' parts in turn."""
    batches = micro_batches(records)
    return bool(given) and any(each.row for each in batches) and batches[0].data.line.shape == given[0][1].shape


def merged_records(run: Run, step: int, by_micro_batch: bool) -> list[Record]:
    records, assembler = merge_step(run, step).records, Assembler()
    records = one_by_one(records, micro_batches(records)) if by_micro_batch else records
    for record in records:
        record.inputs, record.outputs = (
            [_InParts(value, assembler) if isinstance(value.content, Scattered) else value for value in side]
            for side in (record.inputs, record.outputs)
        )
    return records
