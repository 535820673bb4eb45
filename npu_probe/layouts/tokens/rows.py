"""Which token each row of a value belongs to, and values that are put together from such rows."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.layouts.derived import Array, Derived, bits, numbers, summary_of
from npu_probe.layouts.tokens.batches import Batch, Integers
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content
from npu_probe.summary import rows as fields
from npu_probe.summary.model import Summary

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
    """For a model's result that has only the last columns, or one row for each sequence."""
    count, length = batch.ids.shape
    rows = np.full((count, length), -1)
    if len(shape) == 3 and shape[0] == count and 0 < shape[1] < length:
        rows[:, -shape[1] :] = np.arange(count * shape[1]).reshape(count, -1)
    elif len(shape) == 2 and shape[0] == count:
        rows[np.arange(count), length - 1 - batch.is_real[:, ::-1].argmax(1)] = np.arange(count)
    else:
        return None
    return Axes(tuple(range(len(shape))), len(shape) - 1, rows.reshape(-1))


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


class Part(NamedTuple):
    """The rows that one call adds to a value."""

    content: Content
    axes: Axes
    rows: Integers
    tokens: Integers  # their numbers among the tokens that both runs have


class TokenRows(Derived):
    """A value of the shape `[1, tokens, ...]`, with zeros for the tokens that it lacks.

    If it is `sketched`, it has only the sketches of its rows. Its summary's sketch is then one of their sums, and can
    be compared only with another such.
    """

    __slots__ = ("_is_sketched", "_kept", "features", "parts", "present")

    def __init__(self, parts: Sequence[Part], count: int, features: Shape, is_sketched: bool) -> None:
        like = parts[0].content
        super().__init__(like, (1, count, *features), self._bits)
        if any(part.content.line.status != like.line.status for part in parts):
            self.line.status = fmt.MEASURED
        self.parts, self.features = parts, features
        self._is_sketched = is_sketched and not is_discrete(like.line.dtype)
        self._kept: Array | None = None
        self.present = np.zeros(count, bool)
        self.present[np.concatenate([part.tokens for part in parts])] = True

    def __getattr__(self, name: str) -> Summary:
        if name == "summary" and self._is_sketched:
            self.summary = _summary_of_sketches(self.sketches())
            return self.summary
        return super().__getattr__(name)

    @property
    def saved(self) -> bool:
        return not self._is_sketched

    def raw(self) -> NDArray[np.uint8] | None:  # type: ignore[override]
        return None if self._is_sketched else super().raw()

    def restricted(self, tokens: NDArray[np.bool_]) -> "TokenRows":
        parts = [p._replace(rows=p.rows[tokens[p.tokens]], tokens=p.tokens[tokens[p.tokens]]) for p in self.parts]
        return TokenRows(parts, len(tokens), self.features, self._is_sketched)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """For a block that reads it several times."""
        self._kept = self.sketches() if self._is_sketched else self._bits()
        try:
            yield
        finally:
            self._kept = None

    def sketches(self) -> Array:
        """Of the shape `[tokens, rows of each, fields]`."""
        if self._kept is not None and self._is_sketched:
            return self._kept
        return self._joined([sketches_of(part.content, part.axes.order == HEADS_FIRST) for part in self.parts]).reshape(
            len(self.present), -1, fields.FIELDS
        )

    def _bits(self) -> Array:
        return self._kept if self._kept is not None else self._joined([bits(part.content) for part in self.parts])

    def _joined(self, arrays: list[Array]) -> Array:
        rows = [part.axes.by_row(array)[part.rows] for part, array in zip(self.parts, arrays, strict=True)]
        whole = np.zeros(
            (len(self.present), rows[0].size // len(rows[0]) if len(rows[0]) else math.prod(rows[0].shape[1:])),
            rows[0].dtype,
        )
        whole[np.concatenate([part.tokens for part in self.parts])] = np.concatenate(
            [r.reshape(len(r), whole.shape[1]) for r in rows]
        )
        return whole


def has_rows(content: Content, axes: Axes, is_sketched: bool) -> bool:
    """Whether the dump holds enough to tell one of its tokens from another."""
    if not is_sketched or is_discrete(content.line.dtype):
        return content.saved
    return (
        (content.saved or content.rows is not None)
        and axes.leading < len(content.line.shape)
        and "complex" not in content.line.dtype
    )


def sketches_of(content: Content, is_heads_first: bool) -> Array:
    """Those of its rows, as recorded or from the tensor, with as many dimensions. All heads of a token are one row."""
    sketches = numbers(content.rows) if content.rows is not None else fields.sketch_array(numbers(content))
    if len(shape := content.line.shape) != 4:
        return sketches
    first, second = sketches[: shape[0] * shape[1]], sketches[shape[0] * shape[1] :]
    return second.reshape(shape[0], 1, shape[2], -1) if is_heads_first else first.reshape(*shape[:2], 1, -1)


def _summary_of_sketches(sketches: Array) -> Summary:
    summary = summary_of(np.ascontiguousarray(sketches[..., : fields.SUMS]), "float32")
    norm, nans = (
        float(np.linalg.norm(sketches[..., fields.NORM].astype(np.float64))),
        int(sketches[..., fields.NANS].sum()),
    )
    least, greatest = float(sketches[..., fields.LEAST].min()), float(sketches[..., fields.GREATEST].max())
    others = int(sketches[..., fields.LEFT_OUT].sum()) - nans
    return Summary(least, greatest, None, norm, nans, others, sketch=summary.sketch, sketch_norm=norm)


def unmatched(like: Content, reason: str) -> Content:
    """Stands for a value that cannot be compared token by token, so that it counts as unchecked."""
    line = fmt.ValueLine(like.line.id, (1,), "", like.line.device, status=fmt.SKIPPED, reason=reason)
    return Content(line, like.store)
