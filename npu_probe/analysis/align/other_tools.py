"""Brings one of our dumps and one of msprobe's down to what both record: the modules below the root."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from npu_probe.analysis.align.view import View, at_path
from npu_probe.layouts.sequences import align
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value

_ROOT = re.compile(r"[^.]+#\d+")
_NOTE = (
    "Against msprobe's dump, only modules and saved values are compared, at its levels L0, mix and debug. It has no "
    "record of the root module, of buffers or of the optimizer, and its operators are Python functions."
)


def across_tools(target: View, reference: View) -> tuple[View, View]:
    if {target.header.format, reference.header.format} != {fmt.FORMAT_NAME, fmt.MSPROBE}:
        return target, reference
    if target.header.format == fmt.FORMAT_NAME:
        return _at_module_level(target, reference.copied())
    return _at_module_level(reference, target.copied())[::-1]


def _at_module_level(our_view: View, their_view: View) -> tuple[View, View]:
    ours, theirs = our_view.records, their_view.records
    has_root = any(record.kind == "module" and not record.module for record in theirs)  # our own export has
    has_values = any(record.kind == "value" for record in theirs)
    has_modules = any(record.kind == "module" for record in theirs) or not has_values
    if not has_root:
        _name_models(ours, theirs)

    def they_would_record(record: Record) -> bool:
        if record.kind != "module":
            return record.kind == "value" and has_values
        is_root = not record.module or _ROOT.fullmatch(record.module)
        is_plain = record.phase != "optimizer" and "raised" not in record.flags and "(" not in record.module
        return has_modules and is_plain and (has_root or not is_root)

    shared, whole = _shared_parameters(ours), {r.module for r in theirs if r.phase == "backward" and r.forward}
    their_view = _kept(their_view, lambda record: record.kind != "op" and _we_would_record(record, whole))
    our_view = _kept(our_view, they_would_record)
    for mine, other in _likely_pairs(our_view.records, their_view.records):
        _rename_ports(mine, other, shared)
    return our_view.noting(_NOTE), their_view


def _name_models(ours: list[Record], theirs: list[Record]) -> None:
    """Given a list of models, msprobe puts an index first, where we have nothing or a name like `Decoder#1`."""
    mine, their_modules = ({(r.module, r.op) for r in side if r.kind == "module"} for side in (ours, theirs))
    if not all(re.match(r"\d+\.", path) for path, _ in their_modules) or their_modules <= mine:
        return
    roots = ["", *dict.fromkeys(f"{found[0]}." for r in ours if (found := _ROOT.match(r.module)))]
    names: dict[str, str] = {}
    for index in sorted({path.partition(".")[0] for path, _ in their_modules}, key=int)[: len(roots)]:
        below = [(path.partition(".")[2], op) for path, op in their_modules if path.startswith(f"{index}.")]
        matches = {root: sum((root + path, op) in mine for path, op in below) for root in roots}
        names[index] = max(roots, key=matches.__getitem__)
        roots.remove(names[index])
    renamed = {r: names[index] + rest for r in theirs for index, _, rest in [r.module.partition(".")] if index in names}
    if len({(path, r.op) for r, path in renamed.items()} & mine) > len(their_modules & mine):
        for record, path in renamed.items():
            record.module = path


def _we_would_record(record: Record, with_backward: set[str]) -> bool:
    """We have no backward record of a module that hands its input on, nor one for a tied weight's gradient."""
    if record.kind != "module" or record.phase == "forward":
        return "raised" not in record.flags
    if (forward := record.forward) is None:
        return record.module not in with_backward
    given = [value.content.summary for value in forward.inputs]
    return not all(value.content.summary in given for value in forward.outputs)


def _kept(view: View, is_wanted: Callable[[Record], bool]) -> View:
    """msprobe numbers a module's calls through the step, recomputations too."""
    kept, counts = view.keeping(is_wanted), Counter[tuple[str, str]]()
    for record in kept.records:
        line = record.line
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
        if given.repeats_an_input:  # we record the sum of its gradients, and msprobe each share
            mine.outputs = [value for value in mine.outputs if value.path in parameters]
    inputs = [value for value in mine.inputs if value.role != "buffer"]
    outputs = [value for value in mine.outputs if not value.written]
    is_forward = mine.phase == "forward"
    if is_forward or other.forward is not None:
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
    return [value for value, _ in pairs], [at_path(other, value.path) for value, other in pairs]


def _root(value: Value) -> str:
    return value.path.partition(".")[0]
