"""Padded rows, whose values mean nothing and differ from one attention kernel to the next.

Under left padding and a causal mask some rows may see no key at all. A boolean mask then gives zeros, float32's minimum
the mean of all values, and float16's minimum lets large scores through.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.distance import Distance, Distances
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content, Record


class Padding:
    """The padding of a step's root calls, by the target's numbers. Nothing is looked up until a value is off."""

    def __init__(self, target: Sequence[Record], reference: Sequence[Record], distances: Distances) -> None:
        self._target, self._reference, self._distances = target, reference, distances

    def has_rows_without_keys(self, root: int | None) -> bool:
        """Whether there are such rows, and the two runs' masks are of forms that fill them differently."""
        return root in self._without_keys

    def real_rows(self, root: int | None, value: Content, other: Content) -> Distance | None:
        """The distance without the padded rows. None unless both have a row for each token, saved or sketched."""
        has_rows = (value.saved or value.rows) and value.line.shape == other.line.shape
        rows = self.rows_of(root, value) if has_rows else None
        return None if rows is None else self._distances.of_rows(value, other, rows)

    def rows_of(self, root: int | None, value: Content) -> NDArray[np.bool_] | None:
        """Which rows of its leading dimensions are no padding. None unless it has a row for each token."""
        shape = value.line.shape
        for mask in self._masks.get(root, []):
            batch, length = mask.line.shape
            if (kept := known_elements(mask)) is None:
                continue
            rows: NDArray[np.bool_] = kept.reshape(batch, length) > 0
            if (len(shape) > 2 and shape[:2] == (batch, length)) or (len(shape) == 2 and shape[0] == batch * length):
                return rows
            if len(shape) == 4 and (shape[0], shape[2]) == (batch, length):
                return np.repeat(rows[:, None], shape[1], 1)
        return None

    @functools.cached_property
    def _masks(self) -> dict[int | None, list[Content]]:
        return _padding_masks(self._target)

    @functools.cached_property
    def _without_keys(self) -> set[int | None]:
        mine = _with_empty_rows(self._target, self._masks)
        theirs = _with_empty_rows(self._reference, _padding_masks(self._reference))
        if not (mine or theirs) or set(map(_form, mine)) == set(map(_form, theirs)):
            return set()
        return {*mine.values(), *theirs.values()}


def _padding_masks(records: Sequence[Record]) -> dict[int | None, list[Content]]:
    """The first `[batch, length]` tensor of zeros and ones of each shape that a root call reads.

    Where the model's own record names its arguments, one that is called a mask goes first.
    """
    found: dict[int | None, dict[tuple[int, ...], Content]] = {}
    for record in records:
        for value in record.inputs:
            line, summary = value.content.line, value.content.summary
            if len(line.shape) == 2 and (summary.min, summary.max) == (0, 1) and value.role == "activation":
                masks = found.setdefault(record.root, {})
                if record.kind == "module" and record.parent is None and "mask" in value.path:
                    masks[line.shape] = value.content
                elif record.kind == "op" or "mask" in value.path:
                    masks.setdefault(line.shape, value.content)
    return {root: list(masks.values()) for root, masks in found.items()}


def _form(mask: Content) -> str:
    if mask.summary.inf_count:
        return "infinite"
    return mask.line.dtype if mask.line.dtype in ("bool", "float16") else "huge"


def _with_empty_rows(records: Sequence[Record], masks: dict[int | None, list[Content]]) -> dict[Content, int | None]:
    """The attention masks and masked scores in which a row hides every key, with their root calls."""
    found = {}
    for record in records:
        for value in record.inputs:
            shape, summary = value.content.line.shape, value.content.summary
            if len(shape) != 4 or not 0 < shape[2] <= shape[3] or not shape[1]:
                continue
            batch, heads, length, keys = shape
            padded = next((_zeros(m) for m in masks.get(record.root, []) if m.line.shape == (batch, length)), 0)
            is_boolean = value.content.line.dtype == "bool"
            hidden = _zeros(value.content) if is_boolean else summary.masked_count + (summary.inf_count or 0)
            causal = batch * length * ((length - 1) / 2 + keys - length)
            # Beyond the causal triangle, pads on the right hide only each other, and one on the left its whole column.
            if padded and hidden / heads - causal > padded * (min(padded, length) + 1) / 2:
                found[value.content] = record.root
    return found


def _zeros(content: Content) -> int:
    """How many there are in a tensor of zeros and ones."""
    norm = content.summary.norm
    return 0 if norm is None or not math.isfinite(norm) else content.size - round(norm**2)
