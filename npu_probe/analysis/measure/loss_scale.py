"""Finds a loss scale that only one run applies, or that differs, so that the gradients are compared without it."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from npu_probe.analysis.calls import is_update
from npu_probe.analysis.pair.records import Pair, Pairing
from npu_probe.layouts.tokens.sums import WeightedLoss
from npu_probe.numerics.dtypes import LEAST_LOSS_SCALE
from npu_probe.numerics.operators import scales_loss
from npu_probe.storage.format import GRAD_SCALE
from npu_probe.storage.records import Content, Record

_LEAST_RATIO = 1.5


class LossScale(NamedTuple):
    scales: tuple[float, float]  # the target's and the reference's; the smaller is taken for 1
    gradients: dict[Content, float]  # the values that may carry it, with its size
    confirmed: bool  # this step divides it out again

    @property
    def sentence(self) -> str:
        side = "target" if self.scales[0] > 1 else "reference"
        return f"The {side}'s loss is scaled by {max(self.scales):,.6g} for the backward pass"


def find_loss_scale(
    target: Sequence[Record], reference: Sequence[Record], pairing: Pairing, is_followed: bool
) -> LossScale | None:
    """From the first gradient that enters a model. A factor that is still there at the update is no loss scale.

    A follower takes gradients with a small factor as they are, so its update agrees though nothing divides that out.
    """
    pairs = [pair for record in target if (pair := pairing.pairs.get(record)) and record.line.phase != "forward"]
    inside = (pair for pair in pairs if pair.target.phase == "backward" and pair.target.call is not None)
    first = next((pair.target for pair in inside if _ratios([pair])), None)
    while first is not None and first.parent in pairing.pairs and _ratios([pairing.pairs[first.parent]]):
        first = first.parent
    ratio = next(iter(_ratios([pairing.pairs[first]])), 1.0) if first is not None else 1.0
    if 1 / _LEAST_RATIO < ratio < _LEAST_RATIO:
        return None
    if abs(math.log2(ratio) - round(math.log2(ratio))) < 0.1:
        ratio = 2.0 ** round(math.log2(ratio))
    scales, records = ((ratio, 1.0), target) if ratio > 1 else ((1.0, 1 / ratio), reference)
    updates = [pair for pair in pairs if is_update(pair.target)]
    confirmed = any(record.kind == "op" and scales_loss(record.op) for record in records)
    fused = any(v and v.path == GRAD_SCALE for pair in updates for port in pair.inputs for v in port)
    if left := _ratios(updates):
        left = [each * ratio for each in left] if is_followed and max(scales) < LEAST_LOSS_SCALE else left
        confirmed |= fused or abs(math.log(statistics.median(left) / ratio)) > abs(math.log(ratio)) / 2
    if not confirmed and (left or max(scales) < LEAST_LOSS_SCALE):
        return None
    calls = [r for r in records if r.line.phase == "backward" or (fused and r.line.phase == "optimizer")]
    gradients = [v.content for call in calls for v in (*call.inputs, *call.outputs) if v.role == "gradient"]
    gradients += [v.content for r in records for v in r.outputs if isinstance(v.content, WeightedLoss)]
    return LossScale(scales, dict.fromkeys(gradients, max(scales)), confirmed)


def _ratios(pairs: Iterable[Pair]) -> list[float]:
    """The norms of the gradients that the target's calls are given, over those of the reference's."""
    ports = (port for pair in pairs for port in pair.inputs)
    found = (a.norm / b.norm for a, b in ports if a and b and "gradient" in (a.role, b.role) and a.norm and b.norm)
    return [ratio for ratio in found if 0 < ratio < math.inf]
