"""How far each rank's slice of a merged value is from the same elements of the other run's."""

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.distance import Distance
from npu_probe.layouts.ranks.wholes import Whole

_NONFINITE = 1e200  # the square that stands for an element which is NaN or Inf in one run only


def slice_distances(whole: Whole, mine: NDArray[np.float64], theirs: NDArray[np.float64]) -> dict[int, Distance]:
    """By rank, for flat arrays in the layout of `whole`. Empty unless it is made of several slices."""
    if whole.owners is None or len(whole.parts) < 2 or not mine.size == theirs.size == whole.content.size:
        return {}
    owners = whole.owners().reshape(-1)
    with np.errstate(invalid="ignore", over="ignore"):
        squares = [np.where(mine == theirs, 0.0, (mine - theirs) ** 2), mine**2, theirs**2]
    sums = [np.bincount(owners, np.nan_to_num(each, copy=False, nan=_NONFINITE, posinf=_NONFINITE)) for each in squares]
    absolute, own, others = np.sqrt(sums).tolist()
    ranks: list[int] = np.flatnonzero(np.bincount(owners)).tolist()
    return {rank: Distance(absolute[rank], own[rank], others[rank], exact=True) for rank in ranks}
