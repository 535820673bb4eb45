"""Decides what a measured difference is: rounding, a finding, a consequence, or too early to say."""

import math
from typing import NamedTuple

from npu_probe.analysis.difference import scale
from npu_probe.analysis.flow import Finding, Flow
from npu_probe.analysis.noise import Noise
from npu_probe.analysis.op_kinds import base_name
from npu_probe.analysis.precision import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record
from npu_probe.summary.model import SKETCH_FLOOR

NOTHING = -1.0  # allowed where the cause is known already, so that any difference counts

_AFTER_CULPRIT_MARGIN = 4.0  # large errors do not travel as tamely as rounding does
_SWAMPED = 0.05  # behind a culprit, an input this far off explains any result
_NOISE_MARGIN = 4.0  # one other run is a single sample
_UNDERFLOW_MARGIN = 5.0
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
        self._detailed = detailed
        self._underflow = 2.0**-24 if dtype == "float16" else 0.0  # the spacing of its subnormal numbers

    def report(self, finding: Finding) -> None:
        if not (self.exact and self.findings):
            self.findings[finding] = None

    def settle(self, finding: Finding, incoming: Flow, allowed: float, sure: bool, harmless: bool = False) -> Flow:
        """Accept a difference, or report it, or let it travel on as a suspicion."""
        difference, value = finding.difference, finding.value
        error, partner = difference.error, finding.reference.content
        if difference.identical:
            self.note(finding.record, 0.0, allowed)
            return Flow(partner=partner)
        allowed = self._widened(finding, incoming, allowed)
        self.note(finding.record, error, allowed)
        accepted = Flow(error, error, None, incoming.flip, incoming.blamed, False, partner, error)
        garbage = incoming.garbage or fmt.UNVERIFIED in (value.status, finding.reference.status)
        if self.exact and not incoming.blamed:
            finding.cause = finding.cause or ("bits" if error <= allowed else None)
            allowed = NOTHING
        if allowed >= 0 and error and (is_discrete(value.dtype) or difference.special == "shape"):
            if partner in self._noise and error <= allowed:
                return accepted
            if incoming.noise and not incoming.suspicion and not garbage and _is_choice(finding, incoming):
                finding.cause = "flip"
                return accepted._replace(flip=None if incoming.blamed else incoming.flip or finding)
        else:
            if not (difference.exact or incoming.blamed or incoming.flip) and _is_close_call(error, allowed):
                self.unsettled[finding.record] = None
            if error <= allowed:
                return accepted
        if garbage:
            self.doubts.append(finding)
            return accepted._replace(garbage=True)
        if allowed >= 0 and (incoming.flip or (incoming.blamed and (difference.special or incoming.error > _SWAMPED))):
            return accepted
        if sure:
            self.report(finding)
            return accepted._replace(blamed=True)
        if harmless:
            return accepted
        return accepted._replace(
            noise=incoming.noise, measured=incoming.measured, suspicion=incoming.suspicion or finding
        )

    def note(self, record: Record, error: float, allowed: float) -> None:
        if self._detailed:
            new, old = Judgement(error, 0.0 if self.exact else max(allowed, 0.0)), self.judgements.get(record)
            if old is None or new.share >= old.share:
                self.judgements[record] = new

    def _widened(self, finding: Finding, incoming: Flow, allowed: float) -> float:
        """Adds what does not depend on the call: the sketch's floor, underflow, and the other healthy run."""
        difference, partner = finding.difference, finding.reference.content
        if allowed >= 0:
            norm = scale(partner.summary)
            allowed += 0.0 if difference.exact else 2 * SKETCH_FLOOR
            allowed += _UNDERFLOW_MARGIN * self._underflow * math.sqrt(partner.size) / norm if norm else 0.0
            allowed *= _AFTER_CULPRIT_MARGIN if incoming.blamed else 1.0
        normal = self._noise.get(partner)
        if normal is not None and normal.special == difference.special:
            return max(allowed, _NOISE_MARGIN * normal.error)
        return allowed


def _is_close_call(error: float, allowed: float) -> bool:
    return allowed / _SKETCH_SPREAD < error < allowed * _SKETCH_SPREAD


def _is_choice(finding: Finding, incoming: Flow) -> bool:
    """Integers that come from rounded numbers, or a shape that comes from such integers."""
    return (
        incoming.flip is not None or finding.difference.special != "shape" or base_name(finding.record.op) == "nonzero"
    )
