"""Judges what a merged value does not show: whether its replicas agree, and the statistics of one without a sketch."""

from collections.abc import Iterator

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.distance import Distance, Distances, Special, scale
from npu_probe.analysis.judge.outcomes import Evidence, Finding, Judgement, Kind, Outcome
from npu_probe.analysis.judge.rounding import unknown_past
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.records import Pair
from npu_probe.layouts.ranks.assembly import Assembly
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Record, Value
from npu_probe.summary.model import Summary


def judge_ranks(measured: Measured, judgement: Judgement) -> None:
    """Adds the first finding of either kind. Later ones would follow from it."""
    if not any(view.assemblies for view in measured.views):
        return
    spread, distances = 0.0, measured.distances
    for time, pair, value, other, at_input in _edges(measured):
        assemblies = [view.assemblies.get(v.content) for view, v in zip(measured.views, (value, other), strict=True)]
        is_sum = calls.is_update(pair.target) or calls.gradient_owner(pair.target, value) is not None
        evidence, distance = Evidence.REPLICAS, None if is_sum else _between_replicas(assemblies, distances)
        allowed = thresholds.REPLICA_MARGIN * measured.precision.unit + thresholds.FORWARD_MARGIN * spread
        if distance is None or distance.symmetric <= allowed:
            spread = max(spread, distance.symmetric if distance else 0.0)
            evidence, distance = Evidence.NORM, _between_norms(assemblies, value, other, measured)
            allowed = _allowed_for_norm(measured, pair.target, value, is_sum)
        if distance is not None and (distance.special or distance.symmetric > allowed):
            if judgement.outcome(value, other).kind is not Kind.OVER:
                finding = Finding(pair.target, value, other, distance, 0.0, allowed, at_input, evidence, time=time)
                is_weight = value.role == "parameter"
                finding.parameter = value.name if is_weight else calls.gradient_owner(pair.target, value)
                judgement.findings.append(finding)
                judgement.outcomes[value.content, other.content] = Outcome(Kind.OVER, "", distance.symmetric, allowed)
            return


def _edges(measured: Measured) -> Iterator[tuple[int, Pair, Value, Value, bool]]:
    """The paired values in the order in which they arose, each with its time and whether it is an input."""
    pairs, opened = measured.pairing.pairs, set[Record]()
    for time, record in enumerate(measured.target.records):
        opening: list[Record] = []
        outer: Record | None = record
        while outer is not None and outer not in opened:
            opening.append(outer)
            outer = outer.parent
        opened.update(opening)
        for pair in (pairs[each] for each in reversed(opening) if each in pairs and not calls.is_update(each)):
            yield from ((time, pair, a, b, True) for a, b in pair.inputs if a and b)
        if record in pairs and not calls.is_update(record):
            yield from ((time, pairs[record], a, b, False) for a, b in pairs[record].outputs if a and b)


def _between_replicas(assemblies: list[Assembly | None], distances: Distances) -> Distance | None:
    found = [
        distance
        for each in assemblies
        if each is not None and each.whole is not None
        for copy in each.reading.copies
        if copy is not each.whole and (distance := distances.between(each.whole.content, copy.content))
    ]
    return max(found, key=lambda distance: (distance.special is not None, distance.symmetric), default=None)


def _between_norms(
    assemblies: list[Assembly | None], value: Value, other: Value, measured: Measured
) -> Distance | None:
    """A lower bound of the distance, where a run has only the statistics of its shards."""
    known: list[Summary | None] = [each and each.statistics for each in assemblies]
    if known[0] is None and known[1] is None:
        return None
    a, b = (own or each.content.summary for own, each in zip(known, (value, other), strict=True))
    if a.nan_count is None or b.nan_count is None:
        return None
    if a.nan_count != b.nan_count:
        return Distance(float("inf"), special=Special.NONFINITE)
    is_scaled = value.role == "gradient" and measured.loss_scale is not None
    if is_scaled or any(each.masked_count or each.inf_count for each in (a, b)) or is_discrete(value.dtype):
        return None
    return Distance(abs(scale(a) - scale(b)), scale(a), scale(b))


def _allowed_for_norm(measured: Measured, record: Record, value: Value, is_sum: bool) -> float:
    """Its past is unknown, as is that of a saved value. A sum over the batch may cancel, and one to a vector wholly."""
    if is_sum and sum(size > 1 for size in value.shape) <= 1:
        return float("inf")
    allowed = thresholds.FORWARD_MARGIN * unknown_past(measured.precision.unit)
    return max(allowed, measured.rtol or 0.0)
