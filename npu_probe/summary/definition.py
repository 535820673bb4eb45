"""The constants of the fingerprint and the sketch, and their last stage, which runs on the host. Needs no torch.

docs/internals/format.md gives the definitions; csrc/kernel.h holds the same constants for the C kernel.
"""

import enum

import numpy as np
from numpy.typing import NDArray

BUCKETS = 64
PAGE_ROWS = 1024
PAGE = PAGE_ROWS * BUCKETS  # elements after which the sketch's row pattern repeats
BLOCK = 4096  # bytes after which the fingerprint's keys repeat
ROW_PERIOD = 4096  # columns after which the signs of a row's sketch repeat
MASK_BELOW = -60000.0
MASK_ABOVE = 2.0**100
MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

_GOLDEN, _FIRST, _SECOND = map(np.uint64, MULTIPLIERS)
_LANES = np.arange(BUCKETS, dtype=np.uint64)

_Words = NDArray[np.uint64]


class _Purpose(enum.IntEnum):
    KEY = 1
    ROW_SIGNS = 2
    ROW_SHUFFLE = 3
    PAGE_SIGNS = 4
    PAGE_SHUFFLE = 5
    COLUMN_SIGNS = 6


PAGE_PURPOSES = int(_Purpose.PAGE_SIGNS), int(_Purpose.PAGE_SHUFFLE)


def _mix(z: _Words) -> _Words:
    z = (z ^ (z >> np.uint64(30))) * _FIRST
    z = (z ^ (z >> np.uint64(27))) * _SECOND
    return z ^ (z >> np.uint64(31))


def _draw(purpose: _Purpose, first: int, count: int) -> _Words:
    return _mix(_GOLDEN * (np.arange(first, first + count, dtype=np.uint64) * np.uint64(8) + np.uint64(purpose)))


def _pattern(
    signs: _Purpose, shuffle: _Purpose, first: int, count: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """For each of `count` rows or pages and each bucket: the lane that goes there, and its sign."""
    lanes = _LANES ^ (_draw(shuffle, first, count) % np.uint64(BUCKETS))[:, None]
    bits = (_draw(signs, first, count)[:, None] >> lanes) & np.uint64(1)
    return lanes.astype(np.int64), np.where(bits, -1, 1).astype(np.float32)


def keys() -> NDArray[np.int32]:
    """What the words of a block are XORed with."""
    return _draw(_Purpose.KEY, 0, BLOCK // 8).view(np.int32)


def page_pattern() -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """`order` and `signs`, such that `page[order] * signs` has each element in the column of its bucket."""
    lanes, signs = _pattern(_Purpose.ROW_SIGNS, _Purpose.ROW_SHUFFLE, 0, PAGE_ROWS)
    return (lanes + np.arange(0, PAGE, BUCKETS)[:, None]).reshape(-1), signs.reshape(-1)


def packed_page_pattern() -> NDArray[np.int16]:
    """The same in a sixth of the bytes: the low 15 bits of `order`, and the top bit set where the sign is -1."""
    order, signs = page_pattern()
    return (order % 2**15 - (signs < 0) * 2**15).astype(np.int16)


def column_signs() -> NDArray[np.float32]:
    """What the elements of a row are multiplied by for its own sketch."""
    return np.where(_draw(_Purpose.COLUMN_SIGNS, 0, ROW_PERIOD) & np.uint64(1), -1, 1).astype(np.float32)


def finish_sketch(pages: NDArray[np.float64], first_page: int) -> NDArray[np.float64]:
    """Adds up the bucket sums of consecutive pages."""
    lanes, signs = _pattern(_Purpose.PAGE_SIGNS, _Purpose.PAGE_SHUFFLE, first_page, len(pages))
    total: NDArray[np.float64] = (np.take_along_axis(pages, lanes, 1) * signs).sum(0)
    return total


def unsketched(sketch: NDArray[np.float64]) -> NDArray[np.float64]:
    """The elements of a tensor that has at most 64, each of which is alone in its bucket."""
    values = sketch
    for purposes in ((_Purpose.PAGE_SIGNS, _Purpose.PAGE_SHUFFLE), (_Purpose.ROW_SIGNS, _Purpose.ROW_SHUFFLE)):
        (lanes,), (signs,) = _pattern(*purposes, 0, 1)
        values = (values * signs)[np.argsort(lanes)]
    return values


def finish_fingerprint(sums: NDArray[np.int64], size: int) -> str:
    """The fingerprint of `size` bytes, from each block's sum of products and sum of words. Ignores extra blocks."""
    products, words = sums[: -(-size // BLOCK)].astype(np.uint64).T
    blocks = products + (words << np.uint64(32)) + _GOLDEN * np.arange(1, len(words) + 1, dtype=np.uint64)
    return f"{int(_mix(_mix(blocks).sum(keepdims=True) + np.uint64(size))[0]):016x}"
