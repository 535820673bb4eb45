"""Brings one of our dumps and one of msprobe's down to what both record: the modules below the root."""

from collections import Counter
from collections.abc import Callable, Sequence

from npu_probe.analysis.alignment import align
from npu_probe.storage import format as fmt
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record, Value

ACROSS_TOOLS_NOTE = (
    "Against msprobe's dump, only modules and saved values are compared, at its levels L0, mix and debug. It has no "
    "record of the root module, of buffers or of the optimizer, and its operators are Python functions."
)


def is_across_tools(headers: tuple[Header, Header]) -> bool:
    return {header.format for header in headers} == {fmt.FORMAT_NAME, fmt.MSPROBE}


def at_module_level(
    target: list[Record], reference: list[Record], headers: tuple[Header, Header]
) -> tuple[list[Record], list[Record]]:
    is_ours_first = headers[0].format == fmt.FORMAT_NAME
    ours, theirs = (target, reference) if is_ours_first else (reference, target)
    has_root = any(record.kind == "module" and not record.module for record in theirs)  # our own export has
    has_values = any(record.kind == "value" for record in theirs)
    has_modules = any(record.kind == "module" for record in theirs) or not has_values
    shared = _shared_parameters(ours)
    theirs = _kept(theirs, lambda record: record.kind != "op" and _has_counterpart(record))
    ours = _kept(
        ours,
        lambda record: (
            has_values
            if record.kind == "value"
            else has_modules and record.kind == "module" and _is_module(record) and (has_root or bool(record.module))
        ),
    )
    for mine, other in _likely_pairs(ours, theirs):
        _rename_ports(mine, other, shared)
    return (ours, theirs) if is_ours_first else (theirs, ours)


def _is_module(record: Record) -> bool:
    """Not an optimizer, a second root, a stage, a traced function or a module that is no part of the model."""
    return record.phase != "optimizer" and "raised" not in record.flags and not {"(", "#"} & {*record.module}


def _has_counterpart(record: Record) -> bool:
    """We have no backward record of a module that hands its input on, nor one for a tied weight's gradient."""
    if record.kind != "module" or record.phase == "forward":
        return "raised" not in record.flags
    forward = record.forward
    given = [value.content.summary for value in forward.inputs] if forward else []
    return forward is not None and not all(value.content.summary in given for value in forward.outputs)


def _kept(records: list[Record], is_wanted: Callable[[Record], bool]) -> list[Record]:
    """msprobe numbers a module's calls through the step, recomputations too."""
    kept = list(filter(is_wanted, records))
    present, counts = set(kept), Counter[tuple[str, str]]()
    for record in kept:
        line = record.line
        while record.parent is not None and record.parent not in present:
            record.parent = record.parent.parent
        for values, maker in ((record.inputs, None), (record.outputs if line.kind == "module" else [], record)):
            for value in values:
                if value.content.producer is not None and value.content.producer not in present:
                    value.content.producer = maker
        line.root, line.flags = None, tuple(flag for flag in line.flags if flag != "recomputed")
        if line.kind == "module":
            line.call = counts[record.module, line.phase]
            counts[record.module, line.phase] += 1
    return kept


def _shared_parameters(records: Sequence[Record]) -> set[str | None]:
    """We record each call's share of their gradients, and msprobe the sum."""
    calls = (record for record in records if record.kind == "module" and record.phase == "forward")
    uses = Counter(
        (record.root, value.name) for record in calls if not record.recomputed for value in record.inputs if value.name
    )
    return {name for (_, name), count in uses.items() if count > 1}


def _likely_pairs(ours: list[Record], theirs: list[Record]) -> list[tuple[Record, Record]]:
    by_place = {(r.module, r.phase, r.call): r for r in theirs if r.kind == "module"}
    found = ((r, by_place.get((r.module, r.phase, r.call))) for r in ours if r.kind == "module")
    return [(mine, other) for mine, other in found if other is not None]


def _rename_ports(mine: Record, other: Record, shared: set[str | None]) -> None:
    """msprobe numbers what we name. In backward, it sees only the gradients of arguments given by position."""
    given = mine.forward or mine
    parameters = {value.path: value.name for value in given.inputs if value.role == "parameter"}
    named = {*given.line.keywords, *parameters}
    if mine.phase == "backward":
        for record in (mine, other):
            record.outputs = [v for v in record.outputs if not (v.path in parameters and parameters[v.path] in shared)]
    inputs = [value for value in mine.inputs if value.role != "buffer"]
    outputs = [value for value in mine.outputs if not value.written]
    is_forward = mine.phase == "forward"
    mine.inputs, other.inputs = _paired(inputs, other.inputs, named if is_forward else set())
    results = _paired(outputs, other.outputs, set() if is_forward else named)
    if results[0] or not is_forward:  # or else the results stay, and show a shape that differs or count as unchecked
        mine.outputs, other.outputs = results


def _paired(mine: list[Value], theirs: list[Value], named: set[str]) -> tuple[list[Value], list[Value]]:
    by_path = {value.path: value for value in theirs}
    pairs = [(value, by_path[value.path]) for value in mine if value.path in by_path and _root(value) in named]
    rest = [[value for value in side if _root(value) not in named] for side in (mine, theirs)]
    if len(rest[0]) == len(rest[1]):
        pairs += zip(*rest, strict=True)
    else:
        pairs += [(a, b) for a, b, _ in align(rest[0], rest[1], [lambda value: value.shape])]
    for value, other in pairs:
        other.path = value.path
    return [value for value, _ in pairs], [other for _, other in pairs]


def _root(value: Value) -> str:
    return value.path.partition(".")[0]
