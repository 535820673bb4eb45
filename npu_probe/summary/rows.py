"""The sketch of each row of a tensor, by which tokens are compared without their activations. Needs no torch.

docs/internals/format.md defines it. This is its plain form; csrc/rows.c and `row_sketches.py` compute the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_probe.summary.definition import MASK_ABOVE, MASK_BELOW, column_signs

SUMS = 16
NORM, LEAST, GREATEST, NANS, LEFT_OUT = range(SUMS, SUMS + 5)  # the fields after the sums
FIELDS = SUMS + 5

# What is kept of a row of logits: the log of its sum of exponentials, the next token with its logit, then the best.
TOTAL, NEXT_TOKEN, NEXT_LOGIT, BEST = range(4)
MOST_BEST = 256  # tokens, followed by as many logits


def covered(x: Any) -> Any:
    """Where an array or tensor holds neither a mask nor NaN or Inf."""
    return (x > MASK_BELOW) & (x < MASK_ABOVE)


def sketched_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """`FIELDS` numbers take the place of the last dimension.

    Of `[batch, a, b, size]`, either `a` or `b` counts heads, whose rows are too short to be worth a sketch each. It is
    sketched as `[batch, a, b * size]`, and then as `[batch, b, a * size]`.
    """
    return (shape[0] * (shape[1] + shape[2]), FIELDS) if len(shape) == 4 else (*shape[:-1], FIELDS)


def sketch_array(x: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    if x.ndim == 4:
        return np.concatenate([sketch_array(each.reshape(-1, each[0, 0].size)) for each in (x, x.swapaxes(1, 2))])
    width, is_covered = x.shape[-1], covered(x)
    kept = np.where(is_covered, x, 0).astype(np.float64)
    signed = np.pad(kept * np.resize(column_signs(), width), [(0, 0)] * (x.ndim - 1) + [(0, -width % SUMS)])
    rest = np.linalg.norm(kept, axis=-1), kept.min(-1), kept.max(-1), np.isnan(x).sum(-1), (~is_covered).sum(-1)
    sums = signed.reshape(*x.shape[:-1], -1, SUMS).sum(-2)
    return np.concatenate([sums, np.stack(rest, -1)], -1).astype(np.float32)
