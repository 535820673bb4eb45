"""What a comparison needs to know about records from inside compiled graphs."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from npu_probe.analysis.distance import Differences
from npu_probe.analysis.result import Coverage
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value

_UNRELATED = 0.25  # where a port may have no partner at all, a value this far off is taken for another one


def in_graph(record: Record) -> bool:
    return fmt.GRAPH in record.flags


def name_ports(first: Record, second: Record, differences: Differences) -> None:
    """A graph knows which values cross a module's edge, but not as which arguments. Their content tells."""
    unnamed, named = (first, second) if in_graph(first) else (second, first)
    unnamed.inputs = _renamed(unnamed.inputs, named.inputs, differences, may_be_absent=True)
    unnamed.outputs = _renamed(unnamed.outputs, named.outputs, differences, may_be_absent=False)
    named.inputs, named.outputs = _unfused(named.inputs), _unfused(named.outputs)


def _unfused(values: list[Value]) -> list[Value]:
    return [value for value in values if value.status != fmt.FUSED]


def _renamed(values: list[Value], named: list[Value], differences: Differences, may_be_absent: bool) -> list[Value]:
    mine, theirs = ([v for v in each if v.role == "activation"] for each in (values, named))
    candidates = []
    for value in _unfused(mine):
        rivals, others = ([v for v in each if _may_be(v, value)] for each in (mine, theirs))
        doubtful = any(v.status == fmt.FUSED for v in rivals + others) or (may_be_absent and len(rivals) != len(others))
        for other in _unfused(others):
            distance = _distance(value, other, differences)
            if not doubtful or distance < _UNRELATED:
                candidates.append((distance, value, other.path))
    paths: dict[Value, str] = {}
    for _, value, path in sorted(candidates, key=lambda candidate: candidate[0]):
        if value not in paths and path not in paths.values():
            paths[value] = value.path = path
    return [value for value in values if value in paths or value.role != "activation"]


def _may_be(a: Value, b: Value) -> bool:
    sizes_fit = len(a.shape) == len(b.shape) and all(
        x == y or -1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True)
    )
    return sizes_fit and is_discrete(a.dtype) == is_discrete(b.dtype)


def _distance(a: Value, b: Value, differences: Differences) -> float:
    difference = differences.between(a.content, b.content)
    return math.inf if difference is None else difference.error


def pair_loose_regions(
    graph: Sequence[Record], eager: Sequence[Record], differences: Differences
) -> Iterable[tuple[Record, Record]]:
    """Outside every module no boundary checks a region, so it takes the nearest result of its own source line."""
    by_line: dict[Hashable, list[Record]] = defaultdict(list)
    for record in eager:
        if record.op != fmt.REGION and record.outputs and record.code:
            by_line[record.phase, record.code, record.outputs[0].shape].append(record)
    for region in graph:
        if region.op == fmt.REGION and region.phase == "forward":
            result = region.outputs[0]
            if others := by_line[region.phase, region.code, result.shape]:
                partner = min(reversed(others), key=lambda other: _distance(result, other.outputs[0], differences))
                others.remove(partner)
                for value in region.inputs:
                    value.role = "region"  # none of them is an argument of that one operator
                yield region, partner


def excuse_unseen(
    coverage: Coverage, target: Sequence[Record], reference: Sequence[Record], judged: Collection[Record]
) -> None:
    """What no compiled dump can hold is no gap, provided that each phase and each compiled call was checked."""
    compiled = [[record for record in side if in_graph(record)] for side in (target, reference)]
    if not any(compiled):
        return
    checked = {(record.root, record.phase) for record in judged if record.outputs}
    phases = {record.phase for record in (*target, *reference) if record.call is not None and record.outputs}
    roots = max(len({record.root for record in side}) for side in compiled)
    if phases <= {phase for _, phase in checked} and roots <= len({root for root, _ in checked}):
        coverage.unseen += coverage.uncovered
        coverage.unseen_examples, coverage.uncovered_examples = coverage.uncovered_examples, []


def compiled_notes(coverage: Coverage, warnings: Iterable[str]) -> list[str]:
    notes = [warning for warning in dict.fromkeys(warnings) if "taps" in warning]
    if coverage.unseen:
        notes.append(
            f"{coverage.unseen:,} calls were not checked, because a compiled dump holds only what its graphs show: "
            f"{', '.join(coverage.unseen_examples)}."
        )
    return notes
