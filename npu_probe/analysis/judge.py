"""Decides what a measured difference is: rounding, a finding, a consequence, or too early to say."""

import math
from typing import NamedTuple

from npu_probe.analysis.distance import scale
from npu_probe.analysis.flow import Finding, Flow
from npu_probe.analysis.noise import Noise
from npu_probe.analysis.op_kinds import base_name
from npu_probe.analysis.patterns import is_dominated, is_plainly_scaled
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import SKETCH_FLOOR

NOTHING = -1.0  # allowed where the cause is known already, so that any difference counts

_AFTER_CULPRIT_MARGIN = 4.0  # large errors do not travel as tamely as rounding does
_SCALED_MARGIN = 0.5  # rounding scatters: it does not scale a whole tensor
_SURVIVES = 4.0  # a suspected error has survived a call if it is the same within this factor
_SWAMPED = 0.05  # behind a culprit or a flip, an input this far off explains any result
_NOISE_MARGIN = 4.0  # one other run is a single sample
_UNDERFLOW_MARGIN = 5.0
_FLIP_MATTERS = 0.25  # a flipped choice is reported if a root call's result moves by this much
_SKETCH_SPREAD = 1.3  # an estimate this close to the limit may belong on its other side


class Judgement(NamedTuple):
    """Relative errors of the value of a record that came closest to its limit, or went furthest beyond it."""

    error: float
    allowed: float

    @property
    def share(self) -> float:
        return self.error / self.allowed if 0 < self.allowed < math.inf else self.error and float(not self.allowed)


class Judge:
    def __init__(self, dtype: str, exact: bool, noise: Noise, detailed: bool) -> None:
        self.findings: dict[Finding, None] = {}
        self.doubts: list[Finding] = []  # differences that memory never written may explain
        self.unsettled: dict[Record, None] = {}
        self.judgements: dict[Record, Judgement] = {}
        self.exact = exact
        self._noise = noise
        self._allowed: dict[Content, float] = {}  # only if `detailed`
        self._detailed = detailed
        self._underflow = 2.0**-24 if dtype == "float16" else 0.0  # the spacing of its subnormal numbers

    def report(self, finding: Finding) -> None:
        if not (self.exact and self.findings):
            self.findings[finding] = None

    def settle(self, finding: Finding, incoming: Flow, allowed: float, sure: bool, harmless: bool = False) -> Flow:
        """Accept a difference, or report it, or let it travel on as a suspicion.

        It is reported only if `sure`. If it is `harmless` instead, it is let go.
        """
        difference, partner = finding.difference, finding.reference.content
        if difference.identical:
            self._note(finding, allowed)
            return Flow(partner=partner)
        allowed = self._widened(finding, incoming, allowed)
        self._note(finding, allowed)
        if self.exact and not incoming.blamed:
            finding.cause = finding.cause or ("bits" if difference.error <= allowed else None)
            allowed = NOTHING
        discrete = bool(difference.error) and (is_discrete(finding.value.dtype) or difference.special == "shape")
        noise = max(difference.error, 1.0) if discrete else difference.error  # a near index is no better than a far one
        accepted = Flow(difference.error, noise, None, incoming.flip, incoming.blamed, False, partner, noise)
        garbage = incoming.garbage or fmt.UNVERIFIED in (finding.value.status, finding.reference.status)
        if not discrete and self._is_within(finding, incoming, allowed):
            return accepted
        if discrete and allowed >= 0:
            if partner in self._noise:
                return accepted
            if incoming.noise and not incoming.suspicion and not garbage and _is_choice(finding, incoming):
                finding.cause = "flip"
                return accepted._replace(flip=None if incoming.blamed else incoming.flip or finding)
        if garbage:
            self.doubts.append(finding)
            return accepted._replace(noise=incoming.noise, measured=incoming.measured, garbage=True)
        if allowed >= 0 and _is_consequence(finding, incoming):
            return accepted
        if sure:
            self.report(finding)
            return accepted._replace(blamed=True)
        if harmless:
            return accepted
        suspicion = incoming.suspicion or finding
        return accepted._replace(
            noise=incoming.noise, measured=incoming.measured, rough=incoming.rough, suspicion=suspicion
        )

    def _is_within(self, finding: Finding, incoming: Flow, allowed: float) -> bool:
        error = finding.difference.error
        close_call = allowed / _SKETCH_SPREAD < error < allowed * _SKETCH_SPREAD
        if close_call and not (finding.difference.exact or incoming.blamed or incoming.flip):
            self.unsettled[finding.record] = None
        if incoming.suspicion is not None and error > _SURVIVES * incoming.noise:
            suspected = incoming.suspicion.difference.error
            if suspected / _SURVIVES < error < suspected * _SURVIVES:
                return False  # it came in with the inputs, whatever this call might have added by itself
        return error <= allowed

    def recall(self, finding: Finding, flow: Flow) -> None:
        """A module hands on a value that was judged inside it."""
        if flow.garbage and finding.difference.error:
            self.doubts.append(finding)
        self._note(finding, self._allowed.get(finding.value.content, 0.0))

    def at_boundary(self, record: Record, value: Value, flow: Flow) -> Flow:
        """Inside a module the two runs may take different ways. At its edge, and where saved, they must agree."""
        suspicion = flow.suspicion
        if suspicion is not None and (record.kind != "op" or _scope(record) != _scope(suspicion.record)):
            self.report(suspicion)
            flow = flow._replace(noise=flow.error, suspicion=None, blamed=True)
        matters = flow.error > (0.0 if is_discrete(value.dtype) else _FLIP_MATTERS)
        if flow.flip is not None and matters and not flow.blamed and _is_outcome(record, value, flow.flip):
            self.report(flow.flip)
            flow = flow._replace(flip=None, blamed=True)
        return flow

    def _note(self, finding: Finding, allowed: float) -> None:
        if self._detailed:
            record = finding.record
            allowed = self._allowed[finding.value.content] = 0.0 if self.exact else max(allowed, 0.0)
            new, old = Judgement(finding.difference.error, allowed), self.judgements.get(record)
            if old is None or new.share >= old.share:
                self.judgements[record] = new

    def _widened(self, finding: Finding, incoming: Flow, allowed: float) -> float:
        """What does not depend on the call: the sketch's floor, underflow, the error's past, and the noise run."""
        difference, partner = finding.difference, finding.reference.content
        if allowed >= 0:
            norm = scale(partner.summary)
            allowed += 0.0 if difference.exact else 2 * SKETCH_FLOOR
            allowed += _UNDERFLOW_MARGIN * self._underflow * math.sqrt(partner.size) / norm if norm else 0.0
            if is_plainly_scaled(finding):
                allowed *= _SCALED_MARGIN
            elif incoming.blamed or incoming.flip:
                allowed *= _AFTER_CULPRIT_MARGIN
        normal = self._noise.get(partner)
        if normal is not None and normal.special == difference.special:
            return max(allowed, _NOISE_MARGIN * normal.error)
        return allowed


def _scope(record: Record) -> tuple[str, int | None, str]:
    return record.module, record.call, record.phase


def _is_outcome(record: Record, value: Value, flip: Finding) -> bool:
    if record.kind == "op":  # without module records, a choice is an outcome when it enters a later root call
        unenclosed = record.parent is None and record.call is not None
        return unenclosed and record.phase == "forward" and is_discrete(value.dtype) and record.root != flip.record.root
    return record.phase == "forward" and (record.kind == "value" or (record.kind == "module" and record.parent is None))


def _is_consequence(finding: Finding, incoming: Flow) -> bool:
    if not (incoming.blamed or incoming.flip):
        return False
    hidden = any(v.role == "activation" and v.content.size > 1000 and is_dominated(v) for v in finding.record.inputs)
    swamped = incoming.noise > _SWAMPED or hidden
    return bool(finding.difference.special) or (swamped and not is_plainly_scaled(finding))


def _is_choice(finding: Finding, incoming: Flow) -> bool:
    """Integers that come from rounded numbers, or a shape that comes from such integers."""
    return (
        incoming.flip is not None or finding.difference.special != "shape" or base_name(finding.record.op) == "nonzero"
    )
