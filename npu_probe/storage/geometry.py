"""Arithmetic on shapes and strides."""

import math
from collections.abc import Sequence


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements lie between the first and the last one in memory, both included."""
    span = 1
    for size, step in zip(shape, stride, strict=True):
        if size == 0:
            return 0
        span += (size - 1) * step
    return span


def walk(shape: Sequence[int], stride: Sequence[int]) -> list[tuple[int, int]]:
    """The (size, stride) pairs with mergeable neighbours merged. Equal walks visit memory in the same order."""
    pairs: list[tuple[int, int]] = []
    for size, step in zip(shape, stride, strict=True):
        if size == 1:
            continue
        if pairs and pairs[-1][1] == size * step:
            pairs[-1] = (pairs[-1][0] * size, step)
        else:
            pairs.append((size, step))
    return pairs


def footprint(shape: Sequence[int], stride: Sequence[int]) -> list[tuple[int, int]]:
    """Equal footprints visit the same memory equally often, in any order."""
    order = sorted(range(len(shape)), key=lambda axis: -stride[axis])
    return walk([shape[axis] for axis in order], [stride[axis] for axis in order])


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the elements fill their extent, without gaps or repeats."""
    pairs = footprint(shape, stride)
    return not pairs or (len(pairs) == 1 and pairs[0][1] == 1)


def is_row_major(shape: Sequence[int], stride: Sequence[int]) -> bool:
    pairs = walk(shape, stride)
    return not pairs or (len(pairs) == 1 and pairs[0][1] == 1)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
