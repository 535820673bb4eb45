"""Where one weight lies in another: as some of its rows, perhaps transposed or in another order."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_probe.layouts.derived import Array, Derived, bits
from npu_probe.storage.records import Content

Shape = tuple[int, ...]
Rows = NDArray[np.intp]
_WIDEST_KERNEL = 7  # a third dimension up to this is taken for a convolution's, and a wider one for a stacked matrix's


def row_width(shape: Shape, transposed: bool = False) -> int:
    """The length of a weight's rows: what one output channel is computed with. 0 if it cannot be transposed."""
    if len(shape) == 2 or (len(shape) == 3 and shape[2] > _WIDEST_KERNEL):
        return shape[-2] if transposed else shape[-1]
    return 0 if transposed else math.prod(shape[1:])


def as_rows(array: NDArray[Any], width: int, transposed: bool) -> NDArray[Any]:
    """A view with the dimensions `[matrices, rows, width]`."""
    return array.reshape(-1, *array.shape[-2:]).swapaxes(1, 2) if transposed else array.reshape(1, -1, width)


@dataclass(frozen=True, eq=False)
class Cut:
    """The rows of a *whole* weight that make up a *part*. Either may have to be transposed to show them as rows."""

    whole: Shape
    part: Shape
    rows: Rows
    transposes_whole: bool = False
    transposes_part: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.part) // len(self.rows)

    @property
    def all_rows(self) -> int:
        return math.prod(self.whole) // self.width

    @property
    def is_range(self) -> bool:
        return bool((np.diff(self.rows) == 1).all())

    @property
    def is_all(self) -> bool:
        return len(self.rows) == self.all_rows

    def take(self, whole: Array) -> Array:
        """The part's elements."""
        stack = as_rows(whole, self.width, self.transposes_whole)
        rows: Array = stack[np.divmod(self.rows, stack.shape[1])]
        if self.transposes_part:
            rows = rows.reshape(-1, self.part[-1], self.width).swapaxes(1, 2)
        return rows.reshape(self.part)

    def put(self, whole: Array, part: Array) -> None:
        stack = as_rows(whole, self.width, self.transposes_whole)
        stack[np.divmod(self.rows, stack.shape[1])] = as_rows(part, self.width, self.transposes_part).reshape(
            -1, self.width
        )


def unused_rows(cuts: Sequence[Cut]) -> Rows:
    """The rows of a whole that none of these takes."""
    is_unused = np.ones(cuts[0].all_rows, bool)
    for cut in cuts:
        is_unused[cut.rows] = False
    return np.flatnonzero(is_unused)


class Cutter:
    """Makes each part of a saved value once, and reads a whole once for all its parts."""

    def __init__(self) -> None:
        self._bits = functools.lru_cache(4)(bits)  # an update reads a weight before and after, and its gradient
        self._made: dict[tuple[Content, Cut, bool], Content] = {}

    def of_weight(self, whole: Content, cut: Cut) -> Content:
        """The part of a weight, or of its gradient."""
        if (key := (whole, cut, True)) not in self._made:
            read = self._bits
            self._made[key] = Derived(whole, cut.part, lambda: cut.take(read(whole)), cut.put)
        return self._made[key]

    def of_result(self, whole: Content, cut: Cut) -> Content:
        """The channels of a module's result, or of its gradient, that the part computes."""
        if (key := (whole, cut, False)) not in self._made:
            axis, shape, read = channel_axis(whole, cut), list(whole.line.shape), self._bits
            assert axis is not None
            shape[axis] = len(cut.rows)

            def put(into: Array, part: Array) -> None:
                np.moveaxis(into, axis, 0)[cut.rows] = np.moveaxis(part, axis, 0)

            self._made[key] = Derived(whole, shape, lambda: read(whole).take(cut.rows, axis), put)
        return self._made[key]


def channel_axis(result: Content, cut: Cut) -> int | None:
    """The dimension of a result that has an element for each row of the whole, if it has one."""
    shape = result.line.shape
    axis = 1 if len(cut.whole) > 2 else -1  # a convolution has its channels first
    return axis if len(shape) > max(axis, 0) and shape[axis] == cut.all_rows else None


def joined_results(parts: Sequence[tuple[Content, Cut]], like: Content) -> Content:
    """The results of the parts as the one that a fused module gives, `like`. All must be saved, and of one dtype."""
    axis = channel_axis(like, parts[0][1])
    assert axis is not None
    shape = list(like.line.shape)

    def compute() -> Array:
        shape_of_part = [*shape]
        shape_of_part[axis] = -1
        joined = np.concatenate([bits(content).reshape(shape_of_part) for content, _ in parts], axis)
        return joined.take(np.argsort(np.concatenate([cut.rows for _, cut in parts])), axis)

    return Derived(max((content for content, _ in parts), key=lambda each: each.line.id), shape, compute)


def joined_weights(parts: Sequence[tuple[Content, Cut]]) -> Content:
    """The whole, from parts that are saved, have one dtype, and leave no row of it unused."""

    def compute() -> Array:
        whole = np.empty(parts[0][1].whole, bits(parts[0][0]).dtype)
        for content, cut in parts:
            cut.put(whole, bits(content))
        return whole

    return Derived(parts[0][0], parts[0][1].whole, compute)
