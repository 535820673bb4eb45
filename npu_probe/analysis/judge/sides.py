"""Judges a step from both sides, so that swapping target and reference never turns a finding into a pass."""

from dataclasses import replace

from npu_probe.analysis import calls
from npu_probe.analysis.judge.absence import judge_absence
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import Finding, Judgement
from npu_probe.analysis.judge.ranks import judge_ranks
from npu_probe.analysis.judge.walk import walk
from npu_probe.analysis.measure.measured import Measured, measure


def judge(measured: Measured, past: Drift) -> tuple[Judgement, Drift]:
    """The outcomes and findings of a step, and the drift that it leaves.

    Every rule is symmetric, but the walk follows the target's dataflow. Where the reference's is another, and no
    module's edge stands for both, the step is walked again from there.
    """
    judgement, drift = walk(measured, past)
    judge_absence(measured, judgement)
    judge_ranks(measured, judgement)
    mine, theirs = (any(r.line.flags and r.recomputed for r in view.records) for view in measured.views)
    has_findings = bool(judgement.findings)
    if (theirs and not mine) or (not has_findings and _has_own_dataflow(measured)):
        for finding in _seen_from_reference(measured, past):
            if finding.subject is not None or not has_findings:
                (judgement.doubts if finding.doubt else judgement.findings).append(finding)
    return judgement, drift


def _has_own_dataflow(measured: Measured) -> bool:
    """Whether the reference computes something without a partner, and outside every module that has edges."""
    paired = {pair.reference for pair in measured.pairing.pairs.values() if pair.certain}
    lone = (r for r in measured.reference.records if r.line.kind == "op" and r not in paired)
    lone = (r for r in lone if not calls.sums_gradients(r))
    return measured.pairing.compiled or any(
        (r.parent is None or r.recomputed) and not calls.is_transparent(r) for r in lone
    )


def _seen_from_reference(measured: Measured, past: Drift) -> list[Finding]:
    """The findings of a walk with the sides swapped, put in the target's terms. A recomputed call is the `subject`."""
    swapped = measure(measured.reference, measured.target, measured.noise, measured.exact, measured.rtol)
    second, _ = walk(swapped, past)
    times = {record: time for time, record in enumerate(measured.target.records)}
    # What the reference recomputes goes wrong in its backward pass, in the order in which it found that.
    backward = next((time for record, time in times.items() if record.phase == "backward"), len(times))
    mirrored = []
    for finding in (*second.findings, *second.doubts):
        record = swapped.pairing.pairs[finding.record].reference
        subject = finding.record if finding.record.recomputed else None
        time = backward - 1 if subject is not None else times[record]
        other_way = replace(finding, value=finding.other, other=finding.value, distance=finding.distance.swapped())
        mirrored.append(replace(other_way, record=record, subject=subject, time=time))
    return mirrored
