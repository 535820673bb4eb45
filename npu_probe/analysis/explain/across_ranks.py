"""Tells the culprits of one step from what they cause on other ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.analysis.result import Culprit
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record

# How many collectives, module calls and records came before. The first two are alike on all ranks even if one of
# them runs extra operators.
Moment = tuple[int, int, int]


class Arising(NamedTuple):
    """When a culprit arose on its rank, and whether it may have come from another."""

    moment: Moment
    exposed: bool
    reduced: bool  # a `.grad`, into which the gradients of all ranks have gone


def arisings(records: Sequence[Record], findings: Sequence[Finding], header: Header) -> list[Arising]:
    if not findings:
        return []
    starts: dict[Record, Moment] = {}
    ends: dict[Record, Moment] = {}
    collectives = modules = 0
    for index, record in enumerate(records):
        ends[record] = collectives, modules, 2 * index + 1
        outer: Record | None = record
        while outer is not None and outer not in starts:
            starts[outer] = collectives, modules, 2 * index
            outer = outer.parent
        collectives += record.collective is not None
        modules += record.kind == "module"
    moments = [(starts if finding.at_input else ends)[finding.record] for finding in findings]
    tainted = [
        moment for moment, finding in zip(moments, findings, strict=True) if finding.evidence is Evidence.COLLECTIVE
    ]
    config = header.config
    misses_collectives = not collectives or bool(config.get("include") or config.get("exclude"))

    def is_exposed(finding: Finding, moment: Moment) -> bool:
        if finding.evidence is Evidence.COLLECTIVE:
            return True
        pinned_to_operator = finding.record.kind == "op" and not finding.at_input
        return not pinned_to_operator and (misses_collectives or any(earlier <= moment for earlier in tainted))

    def is_reduced(finding: Finding) -> bool:
        record = finding.record
        is_sum = finding.value is not None and finding.value.written
        return header.world_size > 1 and (record.kind, record.phase) == ("module", "backward") and is_sum

    pairs = zip(moments, findings, strict=True)
    return [Arising(moment, is_exposed(finding, moment), is_reduced(finding)) for moment, finding in pairs]


def across_ranks(found: Sequence[tuple[Culprit, Arising]]) -> tuple[list[Culprit], list[Culprit]]:
    """The culprits of all ranks, earliest first, and those that are taken for their consequences."""
    several_ranks = len({culprit.rank for culprit, _ in found}) > 1
    with_real_culprit = {culprit.rank for culprit, _ in found if culprit.cause != "collective"}
    kept: list[Culprit] = []
    consequences: list[Culprit] = []
    follows_local_culprit = False
    for culprit, arising in sorted(found, key=lambda pair: pair[1].moment) if several_ranks else found:
        suspects = with_real_culprit if culprit.cause == "collective" else {earlier.rank for earlier in kept}
        if (arising.exposed and suspects - {culprit.rank}) or (arising.reduced and follows_local_culprit):
            consequences.append(culprit)
        else:
            kept.append(culprit)
            follows_local_culprit |= not arising.reduced
    return kept, consequences
