"""Pairs the records of two steps by structure: root call, module path, call order, then operator sequence."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from npu_probe.analysis.align.compiled import in_graph, name_ports, pair_loose_regions
from npu_probe.analysis.align.stages import is_described, is_stage, match_ports
from npu_probe.analysis.distance import Differences
from npu_probe.analysis.op_kinds import base_name, is_transparent
from npu_probe.analysis.sequences import align
from npu_probe.storage.format import REGION
from npu_probe.storage.records import Record, Value


@dataclass
class Scope:
    """One call of a module in one phase: its own record, and the operators directly inside it."""

    module: Record | None = None
    ops: list[Record] = field(default_factory=list)


@dataclass
class Pairing:
    sure: dict[Record, Record] = field(default_factory=dict)  # target to reference
    likely: dict[Record, Record] = field(default_factory=dict)  # in a scope whose insides differ
    even: set[Record] = field(default_factory=set)  # module records whose operators all have partners
    unpaired_reference_ops: dict[Record, list[Record]] = field(default_factory=dict)  # by the target's module record
    compiled: bool = False  # one of the runs has records from inside compiled graphs


ScopeKey = tuple[int | None, str, str | None]  # root call, phase, module path (None outside every module)


def pair_records(target: Sequence[Record], reference: Sequence[Record]) -> Pairing:
    pairing = Pairing()
    roots = _pair_roots(target, reference)
    theirs = _scopes(reference)
    for (root, phase, path), scopes in _scopes(target).items():
        if root is not None and root not in roots:
            continue
        their_root = None if root is None else roots[root]
        others = theirs.get((their_root, phase, path))
        if others is None and phase == "recomputed":  # it must give what the forward pass gave
            others = theirs.get((their_root, "forward", path))
            others = others if others and len(others) == len(scopes) == 1 else None
        for mine, other in _pair_scopes(scopes, others or []):
            _pair_inside(mine, other, pairing)
    by_name = {record.name: record for record in reference if record.kind in ("value", "metric")}
    pairing.sure |= {r: by_name[r.name] for r in target if r.kind in ("value", "metric") and r.name in by_name}
    for record, partner in pairing.sure.items():
        if record.line.kind == "module" and (is_stage(record) or is_described(record)):
            match_ports(record, partner)
    if any(map(in_graph, (*target, *reference))):
        _pair_compiled(target, reference, pairing)
    return pairing


def _pair_compiled(target: Sequence[Record], reference: Sequence[Record], pairing: Pairing) -> None:
    pairing.compiled, differences = True, Differences()
    for mine, other in pairing.sure.items():
        if mine.kind == "module" and mine.phase == "forward" and (in_graph(mine) or in_graph(other)):
            name_ports(mine, other, differences)
    paired = {*pairing.sure, *pairing.sure.values()}
    ours, theirs = (
        [r for r in side if r.kind == "op" and r.call is None and r not in paired] for side in (target, reference)
    )
    pairing.sure.update(pair_loose_regions(ours, theirs, differences))
    pairing.sure.update((mine, region) for region, mine in pair_loose_regions(theirs, ours, differences))


def pair_values(target: Sequence[Value], reference: Sequence[Value]) -> Iterator[tuple[Value, Value | None]]:
    """By argument path. Where the paths differ, as between `output` and `output.0`, by order and shape."""
    if [value.path for value in target] == [value.path for value in reference]:
        return zip(target, reference, strict=True)
    if not reference:
        return ((value, None) for value in target)
    by_path = dict(_numbered(reference))
    partners = {value: by_path[path] for path, value in _numbered(target) if path in by_path}
    if len(partners) < min(len(target), len(reference)):
        mine = [value for value in target if value not in partners]
        others = [value for value in reference if value not in partners.values()]
        if [(v.shape, v.role) for v in mine] == [(v.shape, v.role) for v in others]:
            partners |= zip(mine, others, strict=True)
    return ((value, partners.get(value)) for value in target)


def _numbered(values: Sequence[Value]) -> Iterator[tuple[tuple[str, int], Value]]:
    """A module's argument and its buffer can have one name. The buffer is the later one, and is always there."""
    seen: dict[str, int] = {}
    for value in reversed(values):
        seen[value.path] = seen.get(value.path, 0) + 1
        yield (value.path, seen[value.path]), value


def _scopes(records: Iterable[Record]) -> dict[ScopeKey, list[Scope]]:
    calls: dict[ScopeKey, dict[Hashable, Scope]] = defaultdict(dict)
    for record in records:
        line = record.line
        if line.kind not in ("module", "op"):
            continue
        phase = "recomputed" if record.recomputed else line.phase
        key = (None, phase, None) if line.call is None else (line.root, phase, record.module)
        scopes = calls[key]
        scope = scopes.setdefault(line.call, Scope())
        if line.kind == "op":
            scope.ops.append(record)
        elif scope.module is None:
            scope.module = record
        else:  # a graph that is kept can run backward again
            scopes[line.call, line.id] = Scope(record)
    return {key: list(scopes.values()) for key, scopes in calls.items()}


def _pair_roots(target: Sequence[Record], reference: Sequence[Record]) -> dict[int, int]:
    """If one run has more root calls, such as warm-ups, their inputs tell which belong together."""
    mine, theirs = (sorted({r.root for r in records if r.root is not None}) for records in (target, reference))
    if len(mine) == len(theirs):
        return dict(zip(mine, theirs, strict=True))
    a, b = _root_inputs(target), _root_inputs(reference)
    keys = [
        lambda root: tuple(value.fingerprint for value in root[1]),
        lambda root: tuple(value.shape for value in root[1]),
    ]
    # Backwards, because among calls that look alike the extra ones are warm-ups, which come first.
    aligned = align([(n, a[n]) for n in reversed(mine)], [(n, b[n]) for n in reversed(theirs)], keys)
    return {first[0]: second[0] for first, second, _ in aligned}


def _root_inputs(records: Iterable[Record]) -> dict[int, list[Value]]:
    inputs: dict[int, list[Value]] = defaultdict(list)
    for record in records:
        if record.root is not None and record.call is not None and record.phase == "forward":
            given = [value for value in record.inputs if value.role == "activation" and value.fingerprint]
            if (record.kind == "module" and record.parent is None) or not inputs[record.root]:
                inputs[record.root] = given
    return inputs


def _pair_scopes(mine: list[Scope], theirs: list[Scope]) -> Iterable[tuple[Scope, Scope]]:
    if len(mine) == len(theirs):
        return zip(mine, theirs, strict=True)
    keys = [lambda s: _exact(s.module or s.ops[0]), lambda s: _shapes(s.module or s.ops[0]), lambda s: None]
    return ((first, second) for first, second, _ in align(mine, theirs, keys))


def _pair_inside(mine: Scope, theirs: Scope, pairing: Pairing) -> None:
    pairs = list(align(mine.ops, theirs.ops, [_exact, _shapes, _name]))
    paired = {record for pair in pairs for record in pair[:2]}
    unpaired = [op for op in (*mine.ops, *theirs.ops) if op not in paired]
    same_computation = all(is_transparent(op) for op in unpaired)
    for first, second, level in pairs:
        same_line = level == 0 and first.origin is not None
        sure = not unpaired or (not is_transparent(first) and (same_computation or same_line))
        sure &= first.op != REGION or (level == 0 and first.arguments == second.arguments)
        (pairing.sure if sure else pairing.likely)[first] = second
    if mine.module is not None and theirs.module is not None:
        pairing.sure[mine.module] = theirs.module
        pairing.unpaired_reference_ops[mine.module] = [op for op in theirs.ops if op not in paired]
        if pairs and same_computation:
            pairing.even.add(mine.module)


def _name(record: Record) -> Hashable:
    return base_name(record.op)


def _shapes(record: Record) -> Hashable:
    values = (*record.inputs, *record.outputs)
    return base_name(record.op), record.line.node, tuple(value.content.line.shape for value in values)


def _exact(record: Record) -> Hashable:
    """The line's text rather than its number: the two runs may use different versions of a file."""
    origin = record.origin
    return _shapes(record), origin and (os.path.basename(origin.file), origin.code or origin.line)
