"""Compares one step of one rank, in five stages: align, pair, measure, judge, explain."""

import math
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from npu_probe.analysis import thresholds
from npu_probe.analysis.align.names import ModuleMap
from npu_probe.analysis.align.passes import align_runs
from npu_probe.analysis.align.ported.matching import match_port
from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import is_view
from npu_probe.analysis.explain import gaps
from npu_probe.analysis.explain.across_ranks import Arising, arisings
from npu_probe.analysis.explain.by_token import token_scores, with_position
from npu_probe.analysis.explain.coverage import Counted, count_coverage
from npu_probe.analysis.explain.culprits import Explainer
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.explain.origins import origins
from npu_probe.analysis.explain.ranks import on_ranks
from npu_probe.analysis.explain.tokens import describe_followed
from npu_probe.analysis.explain.where import with_where
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import DRAWN, Evidence, Finding, Judgement, Kind
from npu_probe.analysis.judge.sides import judge
from npu_probe.analysis.judge.stray_writes import stray_writes
from npu_probe.analysis.measure.measured import Measured, measure, measure_noise
from npu_probe.analysis.result import Coverage, Culprit, TokenScore
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.records import Record

_DRAWN_NOTE = "What the runs computed outside the model from random numbers differs, and was not judged."


class Tolerance(NamedTuple):
    """What the user demands or allows, beyond the rounding of the runs' dtypes."""

    exact: bool = False  # the first differing bit is the culprit
    rtol: float | None = None  # the error that a call or weight may add
    accept: tuple[str, ...] = ()  # globs of modules whose differences are known


NO_TOLERANCE = Tolerance()


@dataclass
class StepResult:
    """What the verdict needs of one step. It holds no record, and can be sent between processes."""

    rank: int
    culprits: list[Culprit] = field(default_factory=list)
    arisings: list[Arising] = field(default_factory=list)  # one for each culprit
    coverage: Coverage = field(default_factory=Coverage)
    same_bits: bool = True
    largest_error: float = 0.0
    gaps: list[str] = field(default_factory=list)
    unchecked: str = ""  # why the first of the calls that `coverage` counts as uncovered is so
    notes: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)  # the target's records whose tensors would tell more
    resolutions: dict[float, int] = field(default_factory=dict)  # how many module calls have each, to two digits
    weakest: dict[str, tuple[float, str]] = field(default_factory=dict)  # by phase: the largest, and its module
    loss_scale: tuple[str, bool] | None = None  # a sentence, and whether this step divides the scale out
    unit: float = 0.0  # one rounding of the coarser run
    added: dict[tuple[str, str], float] = field(default_factory=dict)  # by module and phase: the error that it added
    accepted: list[Culprit] = field(default_factory=list)
    follower: str = ""  # "target" or "reference", if one run followed the other
    choices: list[str] = field(default_factory=list)  # that the follower would have made otherwise
    map: dict[str, str | list[str]] = field(default_factory=dict)  # the pairs of modules that have other names
    tokens: int = 0  # how many were matched, if the runs lay them out differently
    scores: list[TokenScore] = field(default_factory=list)


class ComparedStep(NamedTuple):
    """A step's result, with all that it rests on."""

    measured: Measured
    judgement: Judgement
    result: StepResult
    drift: Drift  # for the next step
    uncovered: set[Record]  # the calls that were neither judged nor covered


def compare_step(
    target: View,
    reference: View,
    past: Drift,
    *,
    tolerance: Tolerance = NO_TOLERANCE,
    noise: View | None = None,
    names: ModuleMap | None = None,
) -> ComparedStep:
    """`noise` is this step of a second healthy run."""
    if names is not None:
        reference = names.apply(reference, target)
        # A noise run may also be a healthy run of the target's model, and then it has the right names.
        if noise and {record.module for record in noise.records} != {record.module for record in target.records}:
            noise = names.apply(noise, target)
    strays = stray_writes(target.records, reference.records)
    normal = measure_noise(*match_port(*align_runs(noise, reference))[:2]) if noise else {}
    matched = match_port(*align_runs(target, reference), names, past.links)
    measured = measure(matched.target, matched.reference, normal, tolerance.exact, tolerance.rtol)
    judgement, drift = judge(measured, past)
    facts = Facts(measured, judgement, past)
    explainer = Explainer(facts)
    accepted = _accept(judgement, explainer, tolerance.accept)
    findings, doubts = origins(judgement, measured.following is not None)
    culprits = _one_random({finding: with_position(facts, finding, explainer.explain(finding)) for finding in findings})
    culprits = _without_later_views(facts, culprits)
    culprits = {finding: with_where(facts, finding, culprit) for finding, culprit in culprits.items()}
    is_merged = any(view.assemblies for view in measured.views)
    culprits = on_ranks(facts, culprits) if is_merged else culprits
    drift.flip = explainer.explain(judgement.flips[0]) if judgement.flips else None
    counted = count_coverage(measured, judgement)
    result = _summary(measured, judgement, counted)
    result.accepted, result.map, drift.links = accepted, matched.names, matched.links
    if measured.following is not None:
        result.follower, result.choices = (
            ("target", "reference")[measured.following.follower],
            describe_followed(facts, bool(measured.following.follower)),
        )
        result.notes += [_DRAWN_NOTE] * any(outcome.why is DRAWN for outcome in judgement.outcomes.values())
    if culprits and (doubt := matched.suspects.doubt(next(iter(culprits.values())), result.unit)):
        culprits, result.gaps = {}, [doubt, *result.gaps]
    first = [*strays, *measured.target.culprits, *measured.reference.culprits]
    result.culprits = [*first, *matched.suspects.correct(list(culprits.values()))]
    result.arisings = [Arising((0, 0, 0), False, False)] * len(result.culprits if is_merged else first)
    result.arisings += [] if is_merged else arisings(measured.target.records, list(culprits), target.header)
    result.gaps[:0] = [gaps.of_doubt(finding, measured.target) for finding in doubts]
    return ComparedStep(measured, judgement, result, drift, counted.uncovered)


def _without_later_views(facts: Facts, culprits: dict[Finding, Culprit]) -> dict[Finding, Culprit]:
    """A view computes nothing. Behind a culprit it only cuts out the part in which the inherited error lies."""

    def inherits(finding: Finding, culprit: Culprit) -> bool:
        named = facts.operators.get(culprit.name, finding.record)
        return finding.evidence is Evidence.ERROR and bool(culprit.input_error) and is_view(named)

    return dict(each for at, each in enumerate(culprits.items()) if not (at and inherits(*each)))


def _accept(judgement: Judgement, explainer: Explainer, patterns: tuple[str, ...]) -> list[Culprit]:
    """Takes out the findings in modules whose differences the user knows of, so that later ones stand alone."""
    accepted = []
    for findings in (judgement.findings, judgement.doubts) if patterns else ():
        for finding in findings.copy():
            culprit = explainer.explain(finding)
            if any(fnmatchcase(culprit.module, each) or fnmatchcase(culprit.module, f"{each}.*") for each in patterns):
                findings.remove(finding)
                accepted.append(culprit)
    return accepted


def _summary(measured: Measured, judgement: Judgement, counted: Counted) -> StepResult:
    views = measured.views
    coverage, unchecked, _ = counted
    result = StepResult(measured.target.header.rank or 0, coverage=coverage, unit=measured.precision.unit)
    outcomes = (*(o for key, o in judgement.outcomes.items() if all(key)), *judgement.plain.values())
    result.added = judgement.added
    result.same_bits = all(outcome.kind is Kind.EQUAL for outcome in outcomes)
    own = (error for (_, phase), error in judgement.added.items() if phase == "forward")
    result.largest_error = max(own, default=0.0) if measured.following else _largest_error(measured, judgement)
    result.gaps = [*measured.distances.problems, *[gap for view in views for gap in gaps.unarrived(view)][:1]]
    result.gaps += dict.fromkeys(gap for view in views for gap in view.gaps)
    if not (result.gaps or judgement.findings):
        result.gaps += list(gaps.of_other_data(measured.pairing, measured.target))[:1]
    for side, record in unchecked[:1]:
        paired = {(pair.target, pair.reference)[side] for pair in measured.pairing.pairs.values()}
        outer: Record | None = record
        while outer is not None and outer not in paired:
            outer = outer.parent
        if not (outer is not None and (judgement.findings or judgement.doubts)):
            result.unchecked = gaps.of_call(record, views[side], ("target", "reference")[side], record in paired)
    result.notes = list(dict.fromkeys(note for view in views for note in view.notes))
    if all(view.header.format == FORMAT_NAME for view in views):  # the advice is to capture both again
        result.unsettled = [record.name for record in judgement.unsettled]
    least = rounding.allowance(rounding.Expected("", measured.precision.unit, thresholds.FORWARD_MARGIN))[0]
    resolutions = judgement.resolutions or {("", None, "forward"): least}
    result.resolutions = Counter(map(rounded_up, resolutions.values()))
    for (module, _, phase), size in resolutions.items():
        if phase not in result.weakest or size > result.weakest[phase][0]:
            result.weakest[phase] = size, module
    result.tokens, result.scores = measured.target.token_count, token_scores(measured)
    if (scale := measured.loss_scale) is not None:
        result.loss_scale = scale.sentence, scale.confirmed
    return result


def rounded_up(number: float) -> float:
    """To two digits."""
    return number if number == math.inf else float(f"{number * 1.05:.2g}")


def _largest_error(measured: Measured, judgement: Judgement) -> float:
    """Among the results of root calls, or of all calls if those have no records. Padding and noise are left out."""
    forward = [pair for pair in measured.pairing.pairs.values() if pair.target.line.phase == "forward"]
    final = [pair for pair in forward if pair.target.line.kind == "module" and pair.target.parent is None] or forward
    largest = 0.0
    for value, other in (port for pair in final for port in pair.outputs):
        outcome = judgement.outcome(value, other)
        if value and other and outcome.error and outcome.kind is not Kind.UNCHECKED and outcome.allowed < math.inf:
            distance = measured.distances.between(value.content, other.content)
            largest = max(largest, min(distance.error, 2 * outcome.error) if distance else 0.0)
    return largest


def _one_random(culprits: dict[Finding, Culprit]) -> dict[Finding, Culprit]:
    """Once the generators are apart, every later draw differs."""
    later = set([finding for finding, culprit in culprits.items() if culprit.cause == "random"][1:])
    return {finding: culprit for finding, culprit in culprits.items() if finding not in later}
