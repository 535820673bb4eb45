"""Which token each row of a tensor belongs to."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from npu_probe.layouts.derived import Array, bits
from npu_probe.layouts.tokens.batches import Batch, Integers
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Content, Record, Value

Shape = tuple[int, ...]
HEADS_FIRST = 0, 2, 1, 3  # the order that brings the tokens of `[batch, heads, tokens, size]` to the front


class Axes(NamedTuple):
    """How a tensor holds a call's tokens. `rows` has the row of each token, or -1."""

    order: Shape  # of its dimensions, such that those of the tokens come first
    leading: int  # how many they are
    rows: Integers

    def features(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order[self.leading :])

    def by_row(self, array: Array) -> Array:
        """Of the tensor, or of the sketches of its last dimension."""
        ordered = array.transpose(self.order)
        return ordered.reshape(math.prod(ordered.shape[: self.leading]), *ordered.shape[self.leading :])

    @property
    def is_broadcast(self) -> bool:
        """Whether one row stands for several tokens, so that its gradient is a sum over them."""
        return bool(self.rows.min() >= 0 and self.rows.max() + 1 < len(self.rows))


def plain_axes(shape: Shape, batch: Batch) -> list[Axes]:
    """The ways in which a tensor of this shape may have a row for each token, the likeliest first."""
    (count, length), kept = batch.ids.shape, tuple(range(len(shape)))
    places = np.arange(count * length)
    ways = [
        (shape[:2] == (count, length) or shape[:2] == (1, count * length), Axes(kept, 2, places)),
        (len(shape) == 4 and (shape[0], shape[2]) == (count, length), Axes(HEADS_FIRST, 2, places)),
        (shape[:1] == (count * length,), Axes(kept, 1, places)),
        (len(shape) > 2 and shape[:2] == (length, count), Axes((1, 0, *kept[2:]), 2, places)),
        (shape[:2] == (1, length), Axes(kept, 2, places % length)),  # one for all rows of the batch
        (shape[:1] == (length,) and len(shape) < 3, Axes(kept, 1, places % length)),
    ]
    return [axes for fits, axes in ways if fits]


def last_tokens(shape: Shape, batch: Batch) -> Axes | None:
    """For a result that has only the last columns, or one row for each sequence."""
    (count, length), kept = batch.ids.shape, tuple(range(len(shape)))
    rows, ends = np.full(count * length, -1), batch.ends
    if len(shape) == 3 and shape[0] == count and 0 < shape[1] < length and (count > 1 or len(ends) == 1):
        rows.reshape(count, length)[:, -shape[1] :] = np.arange(count * shape[1]).reshape(count, -1)
        return Axes(kept, 2, rows)
    rows[ends] = np.arange(len(ends))
    leading = next((n for n in (1, 2) if shape[:n] == (1,) * (n - 1) + (len(ends),) and len(shape) <= n + 1), 0)
    return Axes(kept, leading, rows) if leading else None


def chosen_tokens(content: Content, source: Content, axes: Axes) -> Axes | None:
    """For a value whose rows all are rows of an earlier one, as the inputs of an expert or of the last layer are."""
    shape, is_saved = content.line.shape, content.saved and source.saved
    if (
        len(shape) not in (2, 3)
        or axes.features(source.line.shape) != shape[-1:]
        or content.line.dtype != source.line.dtype
    ):
        return None
    mine, theirs = (each if is_saved else each.rows for each in (content, source))
    if mine is None or theirs is None:
        return None
    known, places = axes.by_row(bits(theirs)), defaultdict[bytes, list[int]](list)
    for place in np.flatnonzero(axes.rows >= 0)[::-1]:
        places[known[axes.rows[place]].tobytes()].append(int(place))
    rows = np.full(len(axes.rows), -1)
    for number, row in enumerate(bits(mine).reshape(-1, mine.line.shape[-1])):
        if not (equal := places.get(row.tobytes())):
            return None
        rows[equal.pop() if len(equal) > 1 else equal[0]] = number
    return Axes(tuple(range(len(shape))), len(shape) - 1, rows)


class AxesFinder:
    """Finds the axes of the values in one call of a model, which it must be shown in their order."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._known: dict[Content, Axes] = {}
        self._recent: list[Content] = []  # the last real values that had all tokens
        self._chosen: tuple[Shape, Axes] | None = None  # the leading shape of the last value that had only some

    def note(self, content: Content, axes: Axes) -> None:
        self._known.setdefault(content, axes)
        if not is_discrete(content.line.dtype) and (axes.rows >= 0).all():
            self._recent = [content, *self._recent[:3]]

    def evident(self, record: Record, value: Value) -> list[Axes]:
        """Those that it is known to have, or that its shape allows. A gradient has the axes of its value."""
        ports = (*record.forward.inputs, *record.forward.outputs) if record.forward else ()
        contents = (value.content, *(v.content for v in ports if (v.path, v.shape) == (value.path, value.shape)))
        return [self._known[each] for each in contents if each in self._known][:1] or plain_axes(
            value.shape, self.batch
        )

    def chosen(self, value: Value) -> list[Axes]:
        """By the bits of its rows, or as the last value that was found so."""
        found = (chosen_tokens(value.content, source, self._known[source]) for source in self._recent)
        if (axes := next(filter(None, found), None)) is not None:
            self._chosen = value.shape[:-1], axes
        return [self._chosen[1]] if self._chosen and self._chosen[0] == value.shape[:-1] else []

    def promised(self, value: Value) -> list[Axes]:
        """For a result of the model: the tokens that its caller takes the rows for, whichever it has really picked.

        An engine may want logits for only some of its sequences. They must then be those of last tokens, in order.
        """
        if ways := [*plain_axes(value.shape, self.batch), *filter(None, [last_tokens(value.shape, self.batch)])]:
            return ways
        ways = [self._known[value.content]] if value.content in self._known else self.chosen(value)
        places = [np.flatnonzero(axes.rows >= 0) for axes in ways]
        ends = self.batch.ends
        return [
            a for a, p in zip(ways, places, strict=True) if np.isin(p, ends).all() and (np.diff(a.rows[p]) > 0).all()
        ]

    def is_over_keys(self, record: Record, value: Value) -> bool:
        """Whether it may hold attention's scores or weights, whose columns are tokens too."""
        batch, shape = self.batch, value.shape
        length = batch.ids.shape[1]
        if len(shape) != 4 or shape[2] != length or value.content in self._known:
            return False
        keys = length + batch.cached, length if batch.positions is None else int(batch.positions.max()) + 1
        return shape[3] in keys and not any(v.role == "parameter" and v.shape[-1:] == shape[3:] for v in record.inputs)


def agreeing(ways: Mapping[int, list[Axes]], values: Mapping[int, Value]) -> dict[int, Axes] | None:
    """One way for each call, all of one form. None also if heads cannot be told from as many tokens."""
    forms = {n: {_form(axes, values[n].shape): axes for axes in reversed(each)} for n, each in ways.items()}
    widest = max(values, key=lambda number: values[number].content.size)
    common = [_form(axes, values[widest].shape) for axes in ways[widest]]
    common = [form for form in common if all(form in each for each in forms.values())]
    if not common or (common[0][0], not common[0][1]) in common:
        return None
    return {number: each[common[0]] for number, each in forms.items()}


def _form(axes: Axes, shape: Shape) -> tuple[Shape, bool]:
    return axes.features(shape), axes.order == HEADS_FIRST and shape[1] > 1
