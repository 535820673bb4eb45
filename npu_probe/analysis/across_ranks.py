"""Tells the culprits of one step from what they cause on other ranks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from npu_probe.analysis.flow import Finding
from npu_probe.analysis.result import Culprit
from npu_probe.storage import format as fmt
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record

# How many collectives, module calls and records came before. The first two are alike on all ranks even if one of
# them runs extra operators.
Moment = tuple[int, int, int]


class Arising(NamedTuple):
    """When a culprit arose on its rank, and whether it may have come from another."""

    moment: Moment
    exposed: bool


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
    tainted = [moment for moment, finding in zip(moments, findings, strict=True) if finding.cause == "collective"]
    config = header.config
    misses_collectives = not collectives or bool(config.get("include") or config.get("exclude"))

    def is_exposed(finding: Finding, moment: Moment) -> bool:
        if finding.cause == "collective":
            return True
        pinned_to_operator = finding.record.kind == "op" and not finding.at_input
        return not pinned_to_operator and (misses_collectives or any(earlier <= moment for earlier in tainted))

    return [Arising(moment, is_exposed(finding, moment)) for moment, finding in zip(moments, findings, strict=True)]


def origins(found: Sequence[tuple[Culprit, Arising]]) -> tuple[list[Culprit], list[Culprit]]:
    """The culprits of all ranks, earliest first, and those that are taken for their consequences."""
    ordered = sorted(found, key=lambda pair: pair[1].moment)
    several_ranks = len({culprit.rank for culprit, _ in ordered}) > 1
    with_real_culprit = {culprit.rank for culprit, _ in ordered if culprit.cause != "collective"}
    kept: list[Culprit] = []
    consequences: list[Culprit] = []
    for culprit, arising in ordered if several_ranks else ():
        suspects = with_real_culprit if culprit.cause == "collective" else {earlier.rank for earlier in kept}
        (consequences if arising.exposed and suspects - {culprit.rank} else kept).append(culprit)
    return (kept, consequences) if kept else ([culprit for culprit, _ in found], [])


def unarrived(records: Iterable[Record]) -> Iterator[str]:
    """Results that were promised and never measured."""
    for record in records:
        if record.collective is not None or record.kind == "module":
            for value in record.outputs:
                if value.status == fmt.DEFERRED and value.reason is not None:
                    yield f"The result of {record.name} (step {record.step}, rank {record.rank}) had not arrived."
