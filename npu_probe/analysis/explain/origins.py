"""Tells the findings at which a difference begins from those that only show it again."""

from dataclasses import replace

from npu_probe.analysis import thresholds
from npu_probe.analysis.calls import is_update
from npu_probe.analysis.distance import constant_factor, is_dominated
from npu_probe.analysis.judge.outcomes import Doubt, Evidence, Finding, Judgement

_INDEPENDENT = (Evidence.SETTING, Evidence.NARROWED, Evidence.ABSENT)  # no earlier error can cause these


def origins(judgement: Judgement, is_followed: bool = False) -> tuple[list[Finding], list[Finding]]:
    """The findings and the doubts that do not follow from an earlier one, in the order of the run.

    In a followed run a difference ends at the next edge, so that any finding with inputs that agree is an origin.
    """
    findings: list[Finding] = []
    doubts: list[Finding] = []
    is_cut = False
    for finding in sorted([*judgement.findings, *judgement.doubts], key=_moment):
        if finding.doubt is not None:
            doubts += [] if findings or doubts else [finding]
            continue
        earlier = findings or [each for each in doubts if each.doubt is Doubt.WIDE]
        is_sibling = bool(findings) and findings[0].record is finding.record and is_update(finding.record)
        is_own = is_followed and finding.input_error <= thresholds.SWAMPING_ERROR and not is_cut
        if not earlier or is_sibling or is_own or _is_independent(finding, is_cut):
            findings.append(finding)
            is_cut |= finding.evidence is Evidence.ABSENT and finding.parameter is None
    return _fold_updates(findings), doubts


def _moment(finding: Finding) -> tuple[int, bool, bool]:
    return finding.time, not finding.at_input, finding.evidence is not Evidence.ABSENT


def _is_independent(finding: Finding, is_cut: bool) -> bool:
    """Behind a culprit: whether it adds clearly more than its inputs' error can account for."""
    value, other, distance = finding.value, finding.other, finding.distance
    is_weight = finding.at_input and value is not None and value.role in ("parameter", "buffer")
    if finding.evidence in _INDEPENDENT or is_weight:
        return True
    if finding.evidence not in (Evidence.ERROR, Evidence.COLLECTIVE) or distance.special or not (value and other):
        return False
    if is_update(finding.record) or (is_cut and finding.record.phase != "forward"):
        return False
    if distance.error > 0.2 and not is_dominated(other.content) and constant_factor(value.content, other.content, 0.3):
        return True
    hidden = any(
        v.role == "activation" and v.content.size > 1000 and is_dominated(v.content) for v in finding.record.inputs
    )
    is_swamped = finding.input_error > thresholds.SWAMPING_ERROR or hidden
    return not is_swamped and distance.symmetric > thresholds.CONSEQUENCE_MARGIN * finding.allowed


def _fold_updates(findings: list[Finding]) -> list[Finding]:
    """Where most parameters are updated wrongly, the fault is the optimizer's or the loop's, and no module's."""
    updates = [finding for finding in findings if is_update(finding.record) and finding.parameter]
    if not updates:
        return findings
    given = [finding for finding in updates if finding.at_input]
    wrong = {finding.parameter: finding for finding in reversed(given or updates)}
    sizes = {value.path: value.content.size for value in updates[0].record.outputs}
    is_common = 2 * len(wrong) > len(sizes) and 2 * sum(sizes.get(name or "", 0) for name in wrong) > sum(
        sizes.values()
    )
    kept = list(reversed(wrong.values()))
    if is_common and len({(name or "").rpartition(".")[0] for name in wrong}) > 1:
        kept = [
            replace(
                kept[0], subject=kept[0].record, detail=f" So it is with {len(wrong):,} of {len(sizes):,} parameters."
            )
        ]
    others = [finding for finding in findings if not (is_update(finding.record) and finding.parameter)]
    return sorted(others + kept, key=_moment)
