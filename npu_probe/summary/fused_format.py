"""The Triton kernel's arguments and results, and how the host reads the results. Needs neither Triton nor torch."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.summary import definition, rows
from npu_probe.summary.definition import BLOCK, BUCKETS

# Float32 cannot hold the squares of all that the sketch covers at one scale, so they are summed at three. The masks
# need only one. Each is a factor of the elements.
ENLARGE, SHRINK, SHRINK_MASKS = 2.0**100, 2.0**-50, 2.0**-73
_OVERFLOWN = 2.0**120  # not infinity, because an NPU can be set to saturate

PART = 1024  # elements in the smallest tile, and for each sum in the hash of what is left out
SPAN_HEAD = 40  # 64-bit words of a span's record that precede its hashes
ROW_PIECE = 16384  # a longer row has a record for each so many columns
ROW_RECORD = 24  # floats: the sums, the squares at three scales, least, greatest, NaN, left out, and one unused
SHARD_ROWS = 256  # rows of 64 in each part of a shard's sketch

_Sums = float | NDArray[np.float64]


class Variant(NamedTuple):
    """The arguments that are compiled into the kernel. None depends on a size, so a run meets few variants."""

    KIND: str  # the dtype's name
    WIDTH: int  # bytes in an element
    RUN: int  # 0 if the tensor is contiguous, else how many elements always are, at offsets that are multiples of it
    STEP: int  # elements in a tile
    VECTOR: int  # neighbours that one thread of a GPU loads at once. Only the speed depends on it
    ROWS: bool  # whether it sketches each row
    SHARD: bool  # whether it sketches by the indices of a larger tensor


class Scalars(NamedTuple):
    """The kernel's other arguments. Dimension 0 is the innermost, and `elements` implies the size of dimension 3."""

    elements: int
    tiles: int  # in a span
    size0: int
    size1: int
    size2: int
    stride0: int
    stride1: int
    stride2: int
    stride3: int
    rows_at: int  # the float of the output at which the rows' records begin
    width: int  # of a row
    swapped_width: int  # of a row once dimensions 1 and 2 are swapped, or 0 if that has no sketches
    shard_at: int  # the float of the output at which the shard's sketches begin
    touched: int  # the most rows of 64 in the larger tensor that a line of dimension 0 touches
    origin: int  # the index of the first element in the larger tensor
    outer1: int  # the strides of the larger tensor
    outer2: int
    outer3: int


class Totals(NamedTuple):
    """What follows the sketch among a span's sums, which add up over the spans."""

    total: float  # of the elements that the sketch covers
    plain: float  # their squares in plain tiles; of integers, after SHRINK
    enlarged: float  # their squares in the other tiles, at each scale
    unscaled: float
    shrunk: float
    mask_total: float  # after SHRINK_MASKS
    mask_squares: float
    nans: float
    infs: float
    masks: float


@functools.cache
def span_record(tiles: int, step: int, width: int, extreme: str) -> np.dtype[np.void]:
    """What the kernel writes for a span. `extreme` is the type of the least and the greatest element."""
    parts = tiles * step // PART
    fields = [
        ("sums", ("<f4", BUCKETS + len(Totals._fields)), 0),
        ("low", extreme, 8 * 37),
        ("high", extreme, 8 * 38),
        ("left_out", ("<i8", (parts,)), 8 * SPAN_HEAD),  # 0 throughout a plain tile
        ("hashes", ("<i8", (tiles * -(-step * width // BLOCK),)), 8 * (SPAN_HEAD + parts)),
    ]
    names, formats, offsets = zip(*fields, strict=True)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets})


def squares(enlarged: _Sums, unscaled: _Sums, shrunk: _Sums) -> NDArray[np.float64]:
    """The sums of squares, each from the largest scale at which it did not overflow."""
    large = np.where(unscaled < _OVERFLOWN, unscaled, shrunk / SHRINK**2)
    return np.where(enlarged < _OVERFLOWN, enlarged / ENLARGE**2, large)


@functools.cache
def _sums_of_zeros(parts: int) -> NDArray[np.int64]:
    a, b = definition.keys().astype(np.int64).reshape(parts, -1, 2).transpose(2, 0, 1)
    sums: NDArray[np.int64] = (a * b + ((a + b) << 32)).sum(1)
    return sums


def block_sums(sums: NDArray[np.int64], tile_bytes: int, size: int) -> NDArray[np.int64]:
    """The sums of each block of `size` bytes as `Partials` holds them, from those of each tile's part in it.

    A sum of 0 stands for a part that holds only zeros. A true sum is 0 with a chance of 2^-64.
    """
    share = min(tile_bytes, BLOCK)
    written = sums.reshape(-1)[: -(-size // share)]
    blocks = np.zeros((-(-size // BLOCK), 2), np.int64)
    for part, zeros in enumerate(_sums_of_zeros(BLOCK // share)):
        column = written[part :: BLOCK // share]
        blocks[: len(column), 0] += np.where(column, column, zeros)
        blocks[len(column) :, 0] += zeros
    return blocks


def finish_rows(records: NDArray[np.float32]) -> NDArray[np.float32]:
    """The sketch of each row, from its records: row by piece by ROW_RECORD."""
    *scaled, least, greatest, nans, left_out = np.moveaxis(records[..., rows.SUMS : -1].astype(np.float64), -1, 0)
    rest = np.sqrt(squares(*scaled).sum(1)), least.min(1), greatest.max(1), nans.sum(1), left_out.sum(1)
    sums = records[..., : rows.SUMS].sum(1, np.float64)
    return np.concatenate([sums, np.stack(rest, 1)], 1).astype(np.float32)
