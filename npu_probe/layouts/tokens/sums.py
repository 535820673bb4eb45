"""What has no rows, and adds up over a run's calls: a loss, and the shares of a parameter's gradient."""

import math
from collections.abc import Sequence

import numpy as np

from npu_probe.layouts.derived import Derived, as_dtype, numbers, summarised
from npu_probe.layouts.tokens.calls import ModelCall
from npu_probe.layouts.tokens.rows import unmatched
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content, Value
from npu_probe.summary.model import Summary, sketch_vector


class WeightedLoss(Derived):
    """The losses of several calls, each times the gradient that it was given. So it holds any loss scale too."""

    __slots__ = ()


def weighted_loss(losses: Sequence[tuple[ModelCall, Value]]) -> Content:
    like, total = losses[0][1], 0.0
    for call, value in losses:
        given = (v for r in call.records if r.forward is call.root for v in r.inputs if v.path == value.path)
        weight = next((known_elements(each.content) for each in given), None)
        if weight is None or (loss := known_elements(value.content)) is None:
            return unmatched(like.content, "no backward pass shows how the calls' losses are weighted")
        total += float(weight[0] * loss[0])
    return WeightedLoss(like.content, (), lambda: as_dtype(np.array([total]), like.dtype))


def summed_shares(shares: list[Content], is_sketched: bool) -> Content:
    """Without tensors, their sketches add up, and then tell the norm too."""
    like, shape = shares[0], shares[0].line.shape
    if not is_sketched and all(share.saved for share in shares):
        if len(shares) == 1:
            return like
        return Derived(like, shape, lambda: as_dtype(sum(map(numbers, shares[1:]), numbers(like)), like.line.dtype))
    sketches = [sketch for each in shares if not each.borrowed and (sketch := sketch_vector(each.summary)) is not None]
    if len(sketches) < len(shares):
        return unmatched(like, "its shares have no sketches to add up")
    total = np.sum(sketches, 0)
    norm, sketch = math.hypot(*total), total.astype("<f4").tobytes()
    nans, infs = (int(any(getattr(each.summary, count) for each in shares)) for count in ("nan_count", "inf_count"))
    return summarised(like, shape, Summary(norm=norm, nan_count=nans, inf_count=infs, sketch=sketch, sketch_norm=norm))
