"""The tokens that one call of a model is given, as its integer arguments show them."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Record, Value

Integers = NDArray[np.int64]
_NO_TOKENS = ("pos", "type", "segment", "mask", "label")  # in the names of other integers that are looked up


class Span(NamedTuple):
    """Tokens of one sequence that stand together in a call."""

    row: int
    places: Integers  # among the call's ids, flattened
    ids: list[int]
    position: int | None  # of the first, if the call tells

    def split(self, length: int) -> tuple["Span", "Span"]:
        later = None if self.position is None else self.position + length
        first = self._replace(places=self.places[:length], ids=self.ids[:length])
        return first, Span(self.row, self.places[length:], self.ids[length:], later)


@dataclass(frozen=True)
class Batch:
    """Its arrays have the shape `[rows, length]`. Flattened tokens are one row."""

    ids: Integers
    is_real: NDArray[np.bool_]  # and no padding
    positions: Integers | None
    starts: Integers  # the places at which the call says that a sequence begins
    cached: int  # how many earlier columns its mask covers
    has_mask: bool
    is_flat: bool  # the model was given one dimension

    def cut_at(self, spans: Sequence[Span]) -> "Batch":
        """With the starts of these sequences, of which its positions may not have shown all."""
        return replace(self, starts=np.array([span.places[0] for span in spans], np.int64))

    @functools.cached_property
    def ends(self) -> Integers:
        """The place of each sequence's last token."""
        return np.array([span.places[-1] for span in self.spans()], np.int64)

    def spans(self) -> Iterator[Span]:
        """A row is cut wherever its positions do not count on."""
        length = self.ids.shape[1]
        for row, columns in enumerate(map(np.flatnonzero, self.is_real)):
            places, positions = row * length + columns, None if self.positions is None else self.positions[row, columns]
            is_first = np.isin(places, self.starts) if self.starts.size else np.zeros(len(places), bool)
            if positions is not None:
                is_first[1:] |= (np.diff(positions) != 1) & (np.diff(positions) != np.diff(columns))
            cuts = [0, *(np.flatnonzero(is_first[1:]) + 1), len(places)] if len(places) else []
            for first, last in itertools.pairwise(cuts):
                position = None if positions is None else int(positions[first])
                yield Span(row, places[first:last], self.ids[row, columns[first:last]].tolist(), position)


def read_batch(ids: Integers, arguments: Mapping[str, Integers]) -> Batch:
    """`arguments` are the call's other integers and its masks, by name."""
    is_flat, ids = ids.ndim == 1, np.atleast_2d(ids)
    rows, length = ids.shape
    masks = (a for name, a in arguments.items() if "mask" in name and not _is_for_loss(name) and a.ndim == 2)
    mask = next((a for a in masks if a.shape[0] == rows and a.shape[1] >= length and a.min() >= 0), None)
    named = sorted((name for name in arguments if "pos" in name), key=lambda name: "cache" in name)
    shapes = ids.shape, (1, length), (length,)
    positions = next((arguments[name] for name in named if arguments[name].shape in shapes), None)
    bounds = (a for name, a in arguments.items() if ("cu_" in name or "start" in name) and _are_bounds(a, ids.size))
    starts = min(bounds, key=lambda a: int(a[-1]), default=np.zeros(0, np.int64))  # those of the keys end later
    is_real = np.ones(ids.shape, bool) if mask is None else mask[:, -length:] > 0
    if starts.size:
        is_real.reshape(-1)[starts[-1] :] = False
    positions = None if positions is None else np.broadcast_to(positions, ids.shape)
    return Batch(
        ids, is_real, positions, starts, 0 if mask is None else mask.shape[1] - length, mask is not None, is_flat
    )


def _is_for_loss(name: str) -> bool:
    return any(word in name for word in ("loss", "label", "completion", "response", "action"))


def _are_bounds(array: Integers, size: int) -> bool:
    """Whether it may hold cumulative lengths, as flash attention takes them."""
    return bool(array.ndim == 1 and array[0] == 0 < array[-1] <= size and (np.diff(array) >= 0).all())


def may_be_tokens(name: str) -> bool:
    return not any(word in name for word in _NO_TOKENS)


def token_ids(root: Record, inside: Sequence[Record]) -> Value | None:
    """The one input of a model that it looks up in a table. An encoder with a decoder has two, and gets None."""
    given = {
        value.fingerprint: value
        for value in reversed(root.inputs)
        if value.dtype.startswith("int") and len(value.shape) in (1, 2) and value.content.size and value.fingerprint
        if may_be_tokens(value.path)
    }
    tables = (r for r in inside if any(v.role == "parameter" and len(v.shape) == 2 for v in r.inputs)) if given else ()
    found = {given[v.fingerprint] for record in tables for v in record.inputs[:1] if v.fingerprint in given}
    return found.pop() if len(found) == 1 and not any("decoder" in v.path for v in root.inputs) else None


def batch_of(root: Record, inside: Sequence[Record], ids: Value) -> Batch | None:
    """None unless the dump has the ids. Positions that the model makes itself are taken from the calls `inside`."""
    arguments: dict[str, Integers] = {}
    for record in (root, *inside):
        for value in record.inputs:
            name, is_integer = value.path, is_discrete(value.dtype)
            is_wanted = (is_integer or "mask" in name) if record is root else is_integer and "pos" in name
            if is_wanted and name not in arguments and len(value.shape) in (1, 2):
                if (array := integers(value)) is not None:
                    arguments[name] = array
                elif "mask" in name and is_integer:
                    return None
    return read_batch(arguments[ids.path], arguments) if ids.path in arguments else None


def integers(value: Value) -> Integers | None:
    found = known_elements(value.content) if value.content.size else None
    return (
        None
        if found is None
        else np.rint(np.clip(np.nan_to_num(found), -(2**53), 2**53)).astype(np.int64).reshape(value.shape)
    )
