"""Judges what the distance of a merged value does not show.

Its replicas must agree. A fault on one of many ranks must not pass by being a small share of the whole. And shards that
have no sketch together still have a norm.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.distance import Distance, Special, scale
from npu_probe.analysis.judge.outcomes import Evidence, Finding, Judgement, Kind, Outcome
from npu_probe.analysis.judge.rounding import unknown_past
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.measure.slices import slice_distances
from npu_probe.analysis.pair.records import Pair
from npu_probe.layouts.ranks.assembly import Assembly
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content, Record, Value


class _Edge(NamedTuple):
    """A paired value where a call is given it, or gives it."""

    time: int
    pair: Pair
    value: Value
    other: Value
    at_input: bool

    @property
    def owner(self) -> str | None:
        """The parameter whose gradient or update it is."""
        if calls.is_update(self.pair.target):
            return self.value.path.removesuffix(".grad")
        return None if self.at_input else calls.gradient_owner(self.pair.target, self.value)


class _Excess(NamedTuple):
    evidence: Evidence
    distance: Distance
    allowed: float


def judge_ranks(measured: Measured, judgement: Judgement) -> None:
    """Adds the first such finding, unless the walk has one before it. Later ones would follow from it."""
    if not any(view.assemblies for view in measured.views):
        return
    rules, seen = _Rules(measured, judgement), set[tuple[Content, Content]]()
    for edge in _edges(measured):
        key = edge.value.content, edge.other.content
        if judgement.outcome(edge.value, edge.other).kind is Kind.OVER and measured.following is None:
            return
        if key not in seen and (excess := rules.replicas(edge) or rules.slices(edge) or rules.norms(edge)):
            finding = Finding(edge.pair.target, edge.value, edge.other, excess.distance, 0.0, excess.allowed)
            finding.at_input, finding.evidence, finding.time = edge.at_input, excess.evidence, edge.time
            finding.parameter = edge.value.name if edge.value.role == "parameter" else edge.owner
            if judgement.outcome(edge.value, edge.other).kind is not Kind.OVER:
                judgement.findings.append(finding)
                judgement.outcomes[key] = Outcome(Kind.OVER, "", excess.distance.symmetric, excess.allowed)
            return
        seen.add(key)


def _edges(measured: Measured) -> Iterator[_Edge]:
    """In the order in which they arose. A module's record comes after those inside it, and its inputs before them."""
    pairs, opened = measured.pairing.pairs, set[Record]()
    for time, record in enumerate(measured.target.records):
        opening: list[Record] = []
        outer: Record | None = record
        while outer is not None and outer not in opened:
            opening.append(outer)
            outer = outer.parent
        opened.update(opening)
        for pair in (pairs[each] for each in reversed(opening) if each in pairs):
            yield from (_Edge(time, pair, a, b, True) for a, b in pair.inputs if a and b)
        if record in pairs:
            yield from (_Edge(time, pairs[record], a, b, False) for a, b in pairs[record].outputs if a and b)


class _Rules:
    """The three rules, with what the step's earlier values have shown."""

    def __init__(self, measured: Measured, judgement: Judgement) -> None:
        self._measured, self._judgement = measured, judgement
        self._spread = 0.0  # the largest distance between replicas
        self._slice_error = 0.0  # the largest error of one rank's slice

    def _assemblies(self, edge: _Edge) -> list[Assembly | None]:
        values = edge.value, edge.other
        return [view.assemblies.get(value.content) for view, value in zip(self._measured.views, values, strict=True)]

    def replicas(self, edge: _Edge) -> _Excess | None:
        """A parameter's gradient may cancel to nothing but rounding, so its worst replica is left to the walk."""
        allowed = thresholds.REPLICA_MARGIN * self._measured.precision.unit + thresholds.FORWARD_MARGIN * self._spread
        for each in self._assemblies(edge) if edge.owner is None else ():
            for copy in each.reading.copies if each and each.whole and len(each.reading.copies) > 1 else ():
                distance = each and each.whole and self._measured.distances.between(each.whole.content, copy.content)
                if distance and (distance.special or distance.symmetric > allowed):
                    return _Excess(Evidence.REPLICAS, distance, allowed)
                self._spread = max(self._spread, distance.symmetric if distance else 0.0)
        return None

    def slices(self, edge: _Edge) -> _Excess | None:
        """With tensors, each rank's slice is held to what the whole is allowed, and to what earlier slices had."""
        outcome, value, other = self._judgement.outcome(edge.value, edge.other), edge.value.content, edge.other.content
        is_update = calls.is_update(edge.pair.target) and not edge.at_input
        is_plain = not (value.summary.left_out or is_discrete(edge.value.dtype) or self._judgement.is_rerouted)
        if outcome.kind is not Kind.WITHIN or outcome.allowed == math.inf or not is_plain:
            return None
        if not is_update and (edge.value.role == "parameter" or outcome.why == "padded rows are left out"):
            return None
        found = self._of_slices(edge, is_update)
        if not found:
            return None
        average = math.hypot(*(each.norm for each in found)) / math.sqrt(len(found))
        worst = max(found, key=lambda each: each.absolute / (max(each.norm, average) or 1.0))
        error = worst.absolute / (max(min(worst.target_norm, worst.reference_norm), average) or 1.0)
        if is_update:
            rounding = UNITS.get(edge.value.dtype, 0) + UNITS.get(edge.other.dtype, 0)
            least = rounding * self._measured.norm(value, other) / math.sqrt(len(found))
            lost = [each for each in found if each.norm > least and not (each.target_norm and each.reference_norm)]
            is_over = error > outcome.allowed * thresholds.SLICE_MARGIN
            return _Excess(Evidence.UPDATE, [*lost, worst][0], outcome.allowed) if lost or is_over else None
        inherited = 0.0 if self._measured.following else thresholds.FORWARD_MARGIN * self._slice_error
        allowed = max(outcome.allowed * thresholds.SLICE_MARGIN, inherited)
        self._slice_error = max(self._slice_error, 0.0 if edge.owner else error)
        return _Excess(Evidence.SLICE, worst, allowed) if error > allowed else None

    def _of_slices(self, edge: _Edge, is_update: bool) -> list[Distance]:
        """By the run that has more slices."""
        wholes = [each.whole for each in self._assemblies(edge) if each and each.whole and each.whole.owners]
        whole = max(wholes, key=lambda each: len(each.parts), default=None)
        ports = [(edge.value, edge.other)]
        ports += [(a, b) for a, b in edge.pair.inputs if is_update and a and b and a.path == edge.value.path]
        contents = [value.content for port in ports for value in port]
        if whole is None or len(whole.parts) < 2 or not all(c.saved and c.size == whole.content.size for c in contents):
            return []
        arrays = [array for content in contents if (array := known_elements(content)) is not None]
        if len(arrays) != 2 + 2 * is_update:
            return []
        x, y = self._measured.distances.factors(*contents[:2])
        mine, theirs = (arrays[0] - arrays[2], arrays[1] - arrays[3]) if is_update else (arrays[0] * x, arrays[1] * y)
        return list(slice_distances(whole, mine, theirs).values())

    def norms(self, edge: _Edge) -> _Excess | None:
        """A lower bound of the distance, where a run has only the statistics of its shards. Their past is unknown."""
        known = [each.statistics if each else None for each in self._assemblies(edge)]
        a, b = known[0] or edge.value.content.summary, known[1] or edge.other.content.summary
        if known == [None, None] or a.nan_count is None or b.nan_count is None:
            return None
        if a.nan_count != b.nan_count:
            return _Excess(Evidence.NORM, Distance(math.inf, special=Special.NONFINITE), 0.0)
        is_scaled = edge.value.role == "gradient" and self._measured.loss_scale is not None
        is_vector = sum(size > 1 for size in edge.value.shape) <= 1  # its gradient may cancel, and so its update
        may_cancel = is_vector and (
            edge.owner is not None or (edge.value.role == "parameter" and edge.pair.target.step > 0)
        )
        if (
            is_scaled
            or may_cancel
            or is_discrete(edge.value.dtype)
            or any(s.masked_count or s.inf_count for s in (a, b))
        ):
            return None
        allowed = max(thresholds.FORWARD_MARGIN * unknown_past(self._measured.precision.unit), self._measured.rtol or 0)
        distance = Distance(abs(scale(a) - scale(b)), scale(a), scale(b))
        return _Excess(Evidence.NORM, distance, allowed) if distance.symmetric > allowed else None
