"""What a comparison needs to know about stages and fused kernels."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from npu_probe.analysis.distance import Differences
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.inspection import culprit_at
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value


def is_stage(record: Record) -> bool:
    return fmt.STAGE in record.line.flags


def is_described(record: Record) -> bool:
    """A kernel, or one of its stages."""
    return fmt.KERNEL in record.line.flags


def drop_boundaries(records: Sequence[Record]) -> list[str]:
    """Arguments that no stage uses may be scratch space, so they are not judged. Returns notes that say so."""
    notes: dict[str, None] = {}
    for record in filter(is_described, records):
        if any(value.path.startswith(fmt.BOUNDARY) for value in record.inputs):
            notes[f"The arguments of {record.module} that no stage uses were not judged."] = None
        record.inputs, record.outputs = (
            [value for value in side if is_stage(record) or not value.path.startswith((fmt.BOUNDARY, fmt.AFTER_LAUNCH))]
            for side in (record.inputs, record.outputs)
        )
    return list(notes)


def clobbered_inputs(target: Sequence[Record], reference: Sequence[Record]) -> list[Culprit]:
    """Inputs that a kernel has changed, though no stage writes them, unless the reference's kernel does so too."""
    usual = {(record.module, name) for record, name in _clobbered(reference)}
    return [
        culprit_at(record, "undeclared_write", f"It changed its input {name!r}, which none of its stages writes.")
        for record, name in _clobbered(target)
        if (record.module, name) not in usual
    ]


def _clobbered(records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
    for record in filter(is_described, records):
        after = {value.path: value.content.summary for value in record.outputs}
        for value in record.inputs:
            now, before = after.get(fmt.AFTER_LAUNCH + value.path), value.content.summary
            if now is not None and (now.fingerprint or now) != (before.fingerprint or before):
                yield record, value.path


def is_covered_by_stages(kernel: Record, judged: Collection[Record]) -> bool:
    return is_described(kernel) and not is_stage(kernel) and all(v.content.producer in judged for v in kernel.outputs)


def match_ports(first: Record, second: Record) -> None:
    """Gives partners the same path. A `with` block only numbers its values, and a description may name them anew."""
    if all(_paths(getattr(first, side)) == _paths(getattr(second, side)) for side in ("inputs", "outputs")):
        return
    named, other = (second, first) if is_described(second) and not is_described(first) else (first, second)
    differences, by_name = Differences(), is_described(other)
    inputs = _nearest(named.inputs, other.inputs, differences, by_name)
    outputs = _in_order(named.outputs, other.outputs, differences, by_name)
    for partners, values in ((inputs, other.inputs), (outputs, other.outputs)):
        for value in values:
            value.path = partners[value].path if value in partners else f"{value.path} (unpaired)"
    kept = {*outputs, *outputs.values()}
    for record in (named, other):
        record.outputs = [value for value in record.outputs if value in kept or not _is_inner(value)]


def _paths(values: list[Value]) -> list[str]:
    return [value.path for value in values]


def _is_inner(value: Value) -> bool:
    return value.path.startswith("inner.")


def _form(value: Value) -> tuple[tuple[int, ...], bool]:
    return tuple(size for size in value.shape if size != 1), is_discrete(value.dtype)


def _distance(a: Value, b: Value, differences: Differences) -> float:
    difference = differences.between(a.content, b.content)
    return math.inf if difference is None else difference.error


def _same_names(named: list[Value], others: list[Value], by_name: bool) -> dict[Value, Value]:
    return {other: value for other in others for value in named if by_name and other.path == value.path}


def _nearest(named: list[Value], others: list[Value], differences: Differences, by_name: bool) -> dict[Value, Value]:
    """Inputs come in any order, and one that is wrong shows in the results too."""
    partners = _same_names(named, others, by_name)
    pairs = [(value, other) for value in named for other in others if _form(value) == _form(other)]
    for value, other in sorted(pairs, key=lambda pair: _distance(pair[0], pair[1], differences)):
        if other not in partners and value not in partners.values():
            partners[other] = value
    return partners


def _in_order(named: list[Value], others: list[Value], differences: Differences, by_name: bool) -> dict[Value, Value]:
    """Results of one shape pair by their order. By content, two that were swapped would pass."""
    partners = _same_names(named, others, by_name)
    groups: dict[object, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((named, others)):
        for value in values:
            if value not in partners and value not in partners.values():
                groups[_form(value)][side].append(value)
    for mine, theirs in groups.values():
        fewer, more = sorted((mine, theirs), key=len)
        spare = sorted(
            filter(_is_inner, more), key=lambda v: min((_distance(v, o, differences) for o in fewer), default=0)
        )
        while spare and len(more) > len(fewer):
            more.remove(spare.pop())
        partners.update(zip(theirs, mine, strict=False))
    left = [
        [v for v in side if v not in partners and v not in partners.values() and not _is_inner(v)]
        for side in (others, named)
    ]
    return partners | ({left[0][0]: left[1][0]} if len(left[0]) == len(left[1]) == 1 else {})
