"""What is known about a tensor without keeping it. Needs no torch."""

import math
import struct

import msgspec
import numpy as np
from numpy.typing import NDArray

# Names the definitions in docs/internals/format.md. Fingerprints and sketches of different versions do not compare.
SUMMARY_VERSION = 1

# The distance between two sketches of equal values that summation order can cause, relative to `sketch_norm`.
SKETCH_FLOOR = 4e-6
ONLY_STATISTICS = "the dump has only four statistics of it, and does not count NaN or Inf"
_unpack = struct.Struct("<64f").unpack


class Summary(msgspec.Struct, omit_defaults=True, gc=False):
    """Every field is optional. `min`, `max`, `mean` and `norm` cover the finite elements."""

    # The C kernel passes the fields up to `left_out` by position.
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    norm: float | None = None
    nan_count: int | None = None
    inf_count: int | None = None
    fingerprint: str | None = None
    sketch: bytes | None = None
    sketch_norm: float | None = None  # the norm of the elements that the sketch covers
    masked_count: int = 0  # finite elements left out of the sketch
    left_out: str | None = None  # hash of the positions of all elements left out of the sketch
    reason: str | None = None  # why a field is missing


def has_only_statistics(summary: Summary) -> bool:
    """As in msprobe's dumps. There, a count of 1 stands for at least one."""
    return summary.reason == ONLY_STATISTICS


def sketch_vector(summary: Summary) -> NDArray[np.float64] | None:
    """The sketch's 64 sums."""
    return None if summary.sketch is None else np.frombuffer(summary.sketch, "<f4").astype(np.float64)


def sketch_distance(a: Summary, b: Summary) -> float | None:
    """Estimates the norm of a - b, with left-out elements taken as zero. None if a sketch is missing."""
    if a.sketch is None or b.sketch is None:
        return None
    return math.dist(_unpack(a.sketch), _unpack(b.sketch))  # for 64 numbers, twice as fast as NumPy
