"""Follows a leader that has the same tokens in other calls or places, as a trainer's forward pass follows a rollout."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np
import torch

from npu_probe.layouts.derived import Array, Derived, numbers
from npu_probe.layouts.tokens.axes import last_tokens, plain_axes
from npu_probe.layouts.tokens.batches import Batch, Integers, may_be_tokens, read_batch
from npu_probe.layouts.tokens.calls import ModelCall, model_calls
from npu_probe.layouts.tokens.merging import Merger, Shared
from npu_probe.layouts.tokens.rows import TokenRows
from npu_probe.layouts.tokens.sequences import Layout, Node, tree_of
from npu_probe.layouts.tokens.shared import SharedTokens, unlike_calls
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.recording.following.leader import LeaderStep
from npu_probe.recording.following.swaps import OtherLayout, is_plain
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors
from npu_probe.storage.records import Record, Value


def batch_given(given: Tensors) -> Batch | None:
    """The tokens among the arguments of the follower's model."""
    wanted = (
        (path, tensor)
        for path, tensor in given
        if is_plain(tensor) and tensor.dim() in (1, 2) and tensor.numel()
        if "mask" in path or not (tensor.is_floating_point() or tensor.is_complex())
    )
    with internals.unobserved():
        arguments = {
            path: tensor.clamp(-1, 1).long() if tensor.is_floating_point() else tensor for path, tensor in wanted
        }
        arrays = {path: tensor.cpu().numpy().astype(np.int64) for path, tensor in arguments.items()}
    names = sorted(filter(may_be_tokens, arrays), key=lambda name: not name.endswith("ids"))
    return read_batch(arrays[names[0]], arrays) if names else None


def differs_in_layout(records: list[Record], own: Batch) -> bool:
    """Whether the leader's calls hold the sequences of this first call of the follower, and in another way."""
    batches = [call.batch for call in model_calls(records) if call.batch is not None]
    if not batches or not any(unlike_calls(batches[:1], [own])):
        return False
    shared = SharedTokens(batches, [own])
    is_related = any(not match.has_parted for match in shared.matches)
    return is_related and (batches[0].ids.shape != own.ids.shape or shared.is_moved)


class _Rows(OtherLayout):
    """The leader's rows for those tokens of one call of the follower that it has."""

    __slots__ = ("_batch", "_places")

    def __init__(self, value: Value, batch: Batch, places: Integers) -> None:
        super().__init__(value.path, value.content, value.role, False)
        self._batch, self._places = batch, places

    def fitted(self, own: torch.Tensor) -> Value | None:
        theirs, shape = self.content, tuple(own.shape)
        assert isinstance(theirs, TokenRows)
        ways = [*plain_axes(shape, self._batch), *filter(None, [last_tokens(shape, self._batch)] * (len(shape) == 3))]
        axes = next((each for each in ways if math.prod(each.features(shape)) == math.prod(theirs.features)), None)
        if (
            axes is None
            or (self.role == "gradient" and axes.is_broadcast)
            or own.is_complex()
            or own.is_floating_point() == is_discrete(self.dtype)
        ):
            return None
        rows = np.where(theirs.present, axes.rows[self._places], -1)
        dtype = "float32" if own.is_floating_point() and torch.float64 is not own.dtype else "float64"

        def compute() -> Array:
            with internals.unobserved():
                whole = own.detach().to("cpu", getattr(torch, dtype), copy=True).numpy()
            ordered = np.ascontiguousarray(whole.transpose(axes.order))
            by_row = ordered.reshape(-1, math.prod(theirs.features))
            by_row[rows[rows >= 0]] = numbers(theirs).reshape(len(rows), -1)[rows >= 0]
            array = ordered.transpose(np.argsort(axes.order))
            return array if own.is_floating_point() else array.astype(np.int64)

        content = Derived(theirs, shape, compute)
        content.line = msgspec.structs.replace(content.line, dtype=dtype if own.is_floating_point() else "int64")
        content.summary = theirs.summary
        return Value(self.path, content, self.role, False)


class TokenLeader(LeaderStep):
    """The leader's steps up to an update. For each call of the follower's model, it makes records in that layout."""

    def __init__(self, records: list[Record]) -> None:
        super().__init__(records)
        self.unvisited.clear()
        self.has_updates = bool(self.updates)
        self._model_calls: list[ModelCall] = [call for call in model_calls(records) if call.batch is not None]
        self._tree = Node()
        self._own: Layout | None = None
        self._current, self._before = LeaderStep([]), Counter[str]()
        self._by_root: dict[int | None, LeaderStep] = {}

    def begin(self, batch: Batch, root: int | None, counts: Mapping[tuple[str, bool], int]) -> int:
        """Before a call of the model; `counts` are of its modules' calls so far. Returns how many tokens it lacks."""
        if self._own is None:
            batches = (call.batch for call in self._model_calls if call.batch is not None)
            layout = Layout(batches, tree_of(Layout([batch]).sequences))
            self._tree = tree_of(layout.sequences)
            self._model_calls = [replace(a, batch=b) for a, b in zip(self._model_calls, layout.batches, strict=True)]
            self._own = Layout(guide=self._tree)
        slots, places = [], []
        for span, sequence in self._own.add(batch):
            path, first = self._tree.path(sequence.ids), len(sequence.ids) - len(span.ids)
            if len(path) > first and (theirs := next(iter(path[-1].ending), path[-1].through)) is not None:
                slots += theirs.slots[first : len(path)]
                places += span.places[: len(path) - first].tolist()
        records = Merger(self._model_calls, Shared(slots, False, wants_loss=False)).records if slots else []
        taken = np.array(places, np.int64)
        for record in records:
            for side in (record.inputs, record.outputs):
                side[:] = [
                    _Rows(value, self._own.batches[-1], taken) for value in side if isinstance(value.content, TokenRows)
                ]
        self._current = self._by_root[root] = LeaderStep(records)
        self._backward.update(self._current._backward)
        self._before = Counter({path: count for (path, is_repeated), count in counts.items() if not is_repeated})
        return int(batch.is_real.sum()) - len(slots)

    def call(self, path: str, number: int) -> Record | None:
        return self._current.call(path, number - self._before[path])

    def repeated_call(self, path: str, root: int | None, first_input: torch.Tensor | None) -> Record | None:
        return self._by_root[root].repeated_call(path, 0, None) if root in self._by_root else None

    def draws_of(self, call: Record) -> list[Record]:
        return []
