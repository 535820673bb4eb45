"""What the judge knows as it walks through a step, and the three things that it can do with a value that differs.

It *accepts* the value, whose measured error then counts for the calls that read it. It *blames* a finding for it. Or it
*holds* it under a suspect: a finding that may have no effect, and that travels on with the dataflow until a later value
agrees, which drops it, or must agree, which reports it.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.distance import Distance, Special
from npu_probe.analysis.judge import flips, rounding
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import EQUAL, NOISE, Doubt, Evidence, Finding, Judgement, Kind, Outcome
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.measure.measured import Measured
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value

UNRELATED = 2.0  # the error that is carried on for a value which says nothing about the other run's
HELD = Outcome(Kind.UNCHECKED, "it differs, and only a later value can tell whether that matters")


class Flow(NamedTuple):
    """What is known of a value's error."""

    error: float = 0.0  # the part that is accounted for: measured, or else that of what it was computed from
    hops: float = 0.0  # operators since it was measured
    suspect: Finding | None = None
    flip: Finding | None = None  # a choice upstream went the other way
    is_noise: bool = False  # it is nothing but rounding in both runs


CLEAN = Flow()


def join(flows: Iterable[Flow]) -> Flow:
    """The flow of a value that is computed from all of these."""
    error = hops = 0.0
    suspect = flip = None
    is_noise = False
    for its_error, its_hops, its_suspect, its_flip, its_noise in flows:
        error = its_error if its_error > error else error  # several times faster than `max`
        hops = its_hops if its_hops > hops else hops
        if its_suspect is not None and (suspect is None or its_suspect.certain > suspect.certain):
            suspect = its_suspect
        flip, is_noise = flip or its_flip, is_noise or its_noise
    return Flow(error, hops, suspect, flip, is_noise)


def confirms(distance: Distance, suspect: Finding | None) -> bool:
    """Whether a suspect that needs only some effect to be a finding has had it, in a value this far off."""
    if suspect is None or not suspect.certain:
        return False
    return distance.symmetric > thresholds.NO_EFFECT * min(suspect.distance.symmetric, 1.0)


class State:
    """The outcomes, findings and flows of one step so far. `past` is what the steps before it have left."""

    def __init__(self, measured: Measured, past: Drift) -> None:
        self.measured, self.past = measured, past
        self.judgement, self.drift = Judgement(), past.copy()
        self.outcomes = self.judgement.outcomes
        self.flows: dict[Content, Flow] = {}
        self.at_edges: set[tuple[Content, Content]] = set()  # the pairs that a module's edge has judged
        self.leftovers: set[Content] = set()  # caches that hold unrelated values in their unused slots
        self.padded = self.judgement.padded
        self.drawn: set[Content] = set()  # in a followed run: what stems from other random numbers outside the model
        self.reported: set[Finding] = set()
        self.latest_suspect: Finding | None = None
        self.host_error = 0.0  # of numbers that went to Python, and may come back as scalar arguments
        self.time = 0  # the place of the current record

    @property
    def least_setting(self) -> float:
        """The smallest relative difference of a scalar argument that is no rounding."""
        return thresholds.SETTING_MARGIN * (self.host_error + min(self.measured.precision.unit, 2.0**-10))

    def measure(self, record: Record, value: Value, other: Value) -> Distance | None:
        """How far apart they are, or None if there is nothing to judge. Equal values get their outcome here."""
        mine, theirs = value.content, other.content
        if mine.line.status == fmt.UNINITIALISED == theirs.line.status and record.line.kind != "value":
            return None
        distance = self.measured.distances.between(mine, theirs)
        if distance is None:
            if mine.line.status == fmt.MEASURED == theirs.line.status and not (mine.saved and theirs.saved):
                self.judgement.unsettled[record] = None
        elif distance.special is Special.SHAPE and mine.line.status in calls.HOLDS_NO_DATA:
            return None
        elif distance.identical:
            self.outcomes[mine, theirs], self.flows[mine] = EQUAL, CLEAN
        elif record.line.root in self.padded:
            return self.measured.padding.real_rows(record.line.root, mine, theirs) or distance
        return distance

    def weigh(self, record: Record, value: Value, other: Value, distance: Distance, expected: Expected) -> Outcome:
        """`rounding.weigh` with the noise run's distance. It notes where an estimate is too close to its limit."""
        noise, spread = self.measured.noise, thresholds.SKETCH_SPREAD
        normal = noise.get(other.content) or noise.get(value.content) if noise else None
        outcome = rounding.weigh(distance, value.content, self.tolerated(expected), normal)
        is_close = outcome.allowed < outcome.error * spread < outcome.allowed * spread**2
        if is_close and not (distance.exact or self.judgement.findings):
            self.judgement.unsettled[record] = None
        return outcome

    def tolerated(self, expected: Expected) -> Expected:
        """What is expected, with the user's `rtol` in the place of the roundings."""
        rtol = self.measured.rtol
        if rtol is None:
            return expected
        inherited = thresholds.INHERITED_CEILING * max(0.0, expected.error - self.measured.precision.unit)
        return Expected("rtol", rtol + inherited, 1.0, expected.floor, expected.zero)

    def finding(
        self, record: Record, value: Value, other: Value, distance: Distance, outcome: Outcome, input_error: float
    ) -> Finding:
        """A finding at the current record, which is not yet reported."""
        doubt = Doubt.WIDE if outcome.kind is Kind.UNCHECKED else None
        return Finding(record, value, other, distance, input_error, outcome.allowed, doubt=doubt, time=self.time)

    def report(self, finding: Finding) -> None:
        if finding in self.reported:
            return
        self.reported.add(finding)
        (self.judgement.doubts if finding.doubt else self.judgement.findings).append(finding)
        if finding.value and finding.other and finding.evidence is not Evidence.UPDATE:
            self.outcomes[finding.value.content, finding.other.content] = _failed(finding, finding.distance.symmetric)

    def accept(self, value: Value, other: Value, outcome: Outcome, flip: Finding | None = None) -> Flow:
        """Gives the pair its outcome, and takes the measured error for the value's own from here on."""
        self.outcomes[value.content, other.content] = outcome
        is_noise = outcome.why is NOISE
        error = 0.0 if is_noise else min(outcome.error, UNRELATED)
        flow = self.flows[value.content] = Flow(error, 0.0, None, flip, is_noise)
        return flow

    def hold(self, value: Value, other: Value, suspect: Finding, accounted: Flow) -> Flow:
        """Leaves the pair open. Only the `accounted` part of its error may excuse later values."""
        is_reported = suspect in self.reported and not suspect.doubt
        self.outcomes[value.content, other.content] = Outcome(Kind.OVER, "", math.inf) if is_reported else HELD
        flow = self.flows[value.content] = accounted._replace(suspect=suspect)
        self.latest_suspect = suspect
        return flow

    def blame(self, finding: Finding, value: Value, other: Value, distance: Distance) -> Flow:
        """Reports a finding, which has reached this pair."""
        self.report(finding)
        error = UNRELATED if distance.special or is_discrete(value.dtype) else distance.symmetric
        return self.accept(value, other, _failed(finding, error))

    def demand_bits(self, finding: Finding, outcome: Outcome, value: Value, other: Value) -> Flow:
        """With `exact`: blames the first difference, however small."""
        finding.evidence = Evidence.BITS if outcome.kind is Kind.WITHIN else finding.evidence
        finding.allowed, finding.doubt = 0.0, None
        if self.judgement.findings:
            return self.accept(value, other, Outcome(Kind.OVER, "", outcome.error))
        return self.blame(finding, value, other, finding.distance)

    def accept_leftovers(self, value: Value, other: Value, distance: Distance) -> Flow:
        self.leftovers.add(value.content)
        self.at_edges.add((value.content, other.content))
        outcome = Outcome(Kind.WITHIN, "leftovers in unused slots", distance.symmetric, math.inf)
        self.outcomes[value.content, other.content] = outcome
        return CLEAN

    def accept_flip(
        self, finding: Finding, error: float, width: int | None = None, is_fair: bool = True
    ) -> Flow | None:
        """Accepts integers that differ in no more places than scores that are `error` off would make them.

        `width` is how many were chosen from each row of scores, if not the size of their last dimension.
        """
        value, other = finding.values
        size, shape = value.content.size, value.shape
        count = flips.count_flips(value.content, other.content, finding.distance)
        is_many = count > flips.flips_explained(error, size, width or (shape[-1] if len(shape) > 1 else 1))
        is_all = count >= size > 1 and (value.mean, value.norm) != (other.mean, other.norm)  # and not just reordered
        is_many |= is_all and not finding.input_error
        if (is_many or not is_fair) and other.content not in self.measured.noise:
            finding.evidence, finding.detail = Evidence.CHOICE, f"{count:,.0f} of {size:,}"
            return None
        finding.evidence, finding.doubt = Evidence.FLIP, None
        if is_all and other.content not in self.measured.noise:
            self.report(replace(finding, doubt=Doubt.ALL_FLIPPED))
        self.judgement.is_rerouted = True
        outcome = Outcome(Kind.WITHIN, "a choice that rounding flipped", min(1.0, math.sqrt(2 * count / size)), 1.0)
        return self.accept(value, other, outcome, finding)

    def note_resolution(self, key: tuple[str, int | None, str], allowed: float) -> None:
        """A call, by its module, number and phase, could have added this much error and passed."""
        resolutions = self.judgement.resolutions
        resolutions[key] = max(resolutions.get(key, 0.0), allowed)


def _failed(finding: Finding, error: float) -> Outcome:
    if finding.doubt is not None:
        return Outcome(Kind.UNCHECKED, finding.doubt.value, error, finding.allowed)
    return Outcome(Kind.OVER, "", error, finding.allowed)
