"""Follows all ranks of a job from one process. Each value is merged when the follower has its own to show the shape."""

import math
from collections.abc import Iterator

import torch

from npu_probe.layouts.derived import summarised
from npu_probe.layouts.ranks.assembly import Assembler
from npu_probe.layouts.ranks.mesh import given_data
from npu_probe.layouts.ranks.micro_batches import micro_batches, one_by_one
from npu_probe.layouts.ranks.scattered import Scattered
from npu_probe.layouts.ranks.steps import merge_step
from npu_probe.layouts.tokens.steps import JoinedSteps, stretches
from npu_probe.recording.following.swaps import OtherLayout, dtype_name, fits, is_plain, load_like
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


def has_same_data(records: list[Record], given: Tensors) -> bool:
    """Whether the leader's ranks together were given what the follower's model is given first."""
    models = (record for record in records if record.parent is None and record.phase == "forward")
    value = next((value for record in models for value in record.inputs if isinstance(value, _InParts)), None)
    theirs = value.fitted(given[0][1]) if value and given and is_plain(given[0][1]) else None
    return theirs is not None and fits(theirs, given[0][1]) and load_like(theirs, given[0][1]) is None


def merged_stretches(run: Run) -> Iterator[list[Record]]:
    """The steps up to each update, for a follower with other tokens in each call, whose values show no layout.

    Parts that differ are taken for slices of each token's row. Terms of a sum then fit nothing, and are not followed.
    """
    for steps, _ in stretches(run, 0):
        joined = run.with_processes({rank: JoinedSteps(run.process(rank), {0: steps}) for rank in run.ranks})
        records, assembler = merge_step(joined, 0).records, Assembler()
        tokens = {(r.step, r.root): given[0].content.size for r in records if (given := given_data([r]))}
        for record in records:
            for value in (*record.inputs, *record.outputs):
                wider = _widened(value, tokens.get((record.step, record.root)))
                value.content = assembler.alone(value.content, wider)
        yield records


def _widened(value: Value, tokens: int | None) -> Content | None:
    content, shape = value.content, value.shape
    if (
        not isinstance(content, Scattered)
        or content.parts.obstacle
        or len(shape) < 2
        or math.prod(shape[:-1]) != tokens
    ):
        return None
    row = content.parts.grid[0]
    width = sum(whole.shape[-1] for whole in row) if len({whole.key for whole in row}) > 1 else row[0].shape[-1]
    return summarised(content, (*shape[:-1], width), Summary()) if content.use.has_batch else None


def merged_records(run: Run, step: int, by_micro_batch: bool) -> list[Record]:
    records, assembler = merge_step(run, step).records, Assembler()
    records = one_by_one(records, micro_batches(records)) if by_micro_batch else records
    for record in records:
        record.inputs, record.outputs = (
            [_InParts(value, assembler) if isinstance(value.content, Scattered) else value for value in side]
            for side in (record.inputs, record.outputs)
        )
    return records
