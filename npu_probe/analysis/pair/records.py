"""Pairs the records of two steps by structure: root call, module path, call order, then operator sequence."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from npu_probe.analysis.calls import in_graph, is_transparent, sums_gradients
from npu_probe.analysis.distance import Distances
from npu_probe.analysis.pair.ports import Port, pair_ports
from npu_probe.layouts.sequences import align
from npu_probe.numerics.operators import ACTIVATIONS, base_name
from npu_probe.storage.format import REGION
from npu_probe.storage.records import Record, Value


@dataclass(eq=False, slots=True)
class Pair:
    """A call of the target, the reference's call that stands for it, and their values side by side."""

    target: Record
    reference: Record
    inputs: list[Port]
    outputs: list[Port]
    certain: bool  # they are the same call; otherwise they only look alike, among others that differ
    same_operators: bool = False  # of two module calls: both compute, and by the same operators
    other_activation: bool = False  # of two module calls: they differ in just the activation function that they run


@dataclass
class Pairing:
    pairs: dict[Record, Pair] = field(default_factory=dict)  # by the target's record
    roots: dict[int, int] = field(default_factory=dict)  # the numbers of the root calls that pair
    # By the target's module call: the operators that only the reference's call runs.
    reference_operators: dict[Record, list[Record]] = field(default_factory=dict)
    compiled: bool = False  # one of the runs has records from inside compiled graphs


@dataclass
class _Scope:
    """One call of a module in one phase: its own record, and the operators directly inside it."""

    module: Record | None = None
    ops: list[Record] = field(default_factory=list)


_ScopeKey = tuple[int | None, str, str | None]  # root call, phase, module path (None outside every module)
_Root = tuple[int, str, list[Value]]  # its number, the model's path, and its inputs


def pair_records(target: Sequence[Record], reference: Sequence[Record], distances: Distances) -> Pairing:
    pairing = Pairing(roots=_pair_roots(target, reference, distances))
    pairing.compiled = any(in_graph(record) for side in (target, reference) for record in side if record.line.flags)

    def add(mine: Record, theirs: Record, certain: bool) -> Pair:
        pair = pairing.pairs[mine] = Pair(mine, theirs, *pair_ports(mine, theirs, distances), certain)
        return pair

    their_scopes = _scopes(reference)
    for (root, phase, path), scopes in _scopes(target).items():
        if root is not None and root not in pairing.roots:
            continue
        their_root = None if root is None else pairing.roots[root]
        others = their_scopes.get((their_root, phase, path))
        if others is None and phase == "recomputed":  # it must give what the forward pass gave
            others = their_scopes.get((their_root, "forward", path))
            others = others if others and len(others) == len(scopes) == 1 else None
        for mine, theirs in _pair_scopes(scopes, others or []):
            operators, alone, same_computation = _pair_operators(mine.ops, theirs.ops)
            for each in operators:
                add(*each)
            if mine.module is not None and theirs.module is not None:
                pair = add(mine.module, theirs.module, len(scopes) == len(others or ()))
                pair.same_operators = same_computation and not all(is_transparent(op) for op in mine.ops)
                if alone:
                    pair.other_activation = _differ_in_activation(mine.ops, theirs.ops)
                    pairing.reference_operators[mine.module] = alone
    for saved in _pair_saved(target, reference, pairing.roots):
        add(*saved, True)
    if pairing.compiled:
        paired = {*pairing.pairs, *(pair.reference for pair in pairing.pairs.values())}
        loose = [[r for r in s if r.kind == "op" and r.call is None and r not in paired] for s in (target, reference)]
        for region, operator in _pair_loose_regions(loose[0], loose[1], distances):
            add(region, operator, True)
        for region, operator in _pair_loose_regions(loose[1], loose[0], distances):
            add(operator, region, True)
    return pairing


def _scopes(records: Iterable[Record]) -> dict[_ScopeKey, list[_Scope]]:
    calls: dict[_ScopeKey, dict[Hashable, _Scope]] = defaultdict(dict)
    for record in records:
        line = record.line
        if line.kind not in ("module", "op"):
            continue
        phase = "recomputed" if "recomputed" in line.flags else line.phase
        scopes = calls[(None, phase, None) if line.call is None else (line.root, phase, record.module)]
        if (scope := scopes.get(line.call)) is None:
            scope = scopes[line.call] = _Scope()
        if line.kind == "op":
            scope.ops.append(record)
        elif scope.module is None:
            scope.module = record
        else:  # a graph that is kept can run backward again
            scopes[line.call, line.id] = _Scope(record)
    return {key: _in_order(scopes, key[1] == "backward") for key, scopes in calls.items()}


def _in_order(scopes: dict[Hashable, _Scope], is_backward: bool) -> list[_Scope]:
    """Backward calls can end in any order, so they take that of their forward calls, reversed."""
    if not is_backward or len(scopes) < 2:
        return list(scopes.values())
    first = sorted((call for call in scopes if isinstance(call, int)), reverse=True)
    return [scopes[call] for call in first] + [scope for call, scope in scopes.items() if not isinstance(call, int)]


def _pair_roots(target: Sequence[Record], reference: Sequence[Record], distances: Distances) -> dict[int, int]:
    """In order. If one run has more root calls, such as warm-ups, or threads made them, their inputs tell."""
    mine, theirs = (sorted({r.line.root for r in side if r.line.root is not None}) for side in (target, reference))
    threaded = len(mine) > 1 and any(
        len({r.line.thread for r in side if r.line.phase == "forward" and not r.recomputed}) > 1
        for side in (target, reference)
    )
    if len(mine) == len(theirs) and not threaded:
        return dict(zip(mine, theirs, strict=True))
    a, b = _roots(target, mine), _roots(reference, theirs)
    if threaded:
        return _nearest_roots(a, b, distances)
    # Backwards, because among calls that look alike the extra ones are warm-ups, which come first.
    return {first[0]: second[0] for first, second, _ in align(a[::-1], b[::-1], [_root_bits, _root_shapes])}


def _roots(records: Iterable[Record], numbers: list[int]) -> list[_Root]:
    found: dict[int, _Root] = {}
    for record in records:
        if record.root is not None and record.call is not None and record.phase == "forward":
            given = [value for value in record.inputs if value.role == "activation" and value.fingerprint]
            if record.kind == "module" and record.parent is None:
                found[record.root] = record.root, record.module, given
            elif record.root not in found or not found[record.root][2]:
                found[record.root] = record.root, "", given
    return [found.get(number, (number, "", [])) for number in numbers]


def _root_bits(root: _Root) -> Hashable:
    return root[1], tuple(value.fingerprint for value in root[2])


def _root_shapes(root: _Root) -> Hashable:
    return root[1], tuple(value.shape for value in root[2])


def _nearest_roots(mine: list[_Root], theirs: list[_Root], distances: Distances) -> dict[int, int]:
    """Threads serve requests in any order. Only the inputs choose, so a wrong result cannot find a better partner."""
    pairs: dict[int, int] = {}
    for key in (_root_bits, _root_shapes):
        waiting: dict[Hashable, list[_Root]] = defaultdict(list)
        taken = set(pairs.values())
        for root in theirs:
            if root[0] not in taken:
                waiting[key(root)].append(root)
        for root in mine:
            if root[0] not in pairs and (others := waiting[key(root)]):
                nearest = (
                    others[0] if key is _root_bits else min(others, key=lambda o: _apart(root[2], o[2], distances))
                )
                others.remove(nearest)
                pairs[root[0]] = nearest[0]
    return pairs


def _apart(mine: Sequence[Value], theirs: Sequence[Value], distances: Distances) -> float:
    found = (distances.between(a.content, b.content) for a, b in zip(mine, theirs, strict=True))
    return sum(math.inf if distance is None else distance.symmetric for distance in found)


def _pair_saved(
    target: Sequence[Record], reference: Sequence[Record], roots: dict[int, int]
) -> Iterable[tuple[Record, Record]]:
    """By name and order, within the root call if threads have changed the order of those."""
    reordered = list(roots.values()) != sorted(roots.values())
    theirs: dict[Hashable, list[Record]] = defaultdict(list)
    for record in reversed(reference):
        if record.line.kind in ("value", "metric"):
            theirs[record.line.name or record.name, record.root if reordered else None].append(record)
    for record in target if theirs else ():
        root = roots.get(record.line.root) if reordered and record.line.root is not None else None
        if record.line.kind in ("value", "metric") and (others := theirs[record.line.name or record.name, root]):
            yield record, others.pop()


def _pair_scopes(mine: list[_Scope], theirs: list[_Scope]) -> Iterable[tuple[_Scope, _Scope]]:
    if len(mine) == len(theirs):
        return zip(mine, theirs, strict=True)
    keys = [lambda s: _exact(s.module or s.ops[0]), lambda s: _shapes(s.module or s.ops[0]), lambda s: None]
    return ((first, second) for first, second, _ in align(mine, theirs, keys))


def _pair_operators(
    mine: list[Record], theirs: list[Record]
) -> tuple[list[tuple[Record, Record, bool]], list[Record], bool]:
    """The pairs and how certain each is, the reference's other operators, and whether both compute alike."""
    aligned = list(align(mine, theirs, [_exact, _shapes, _name]))
    paired = {record for pair in aligned for record in pair[:2]}
    # A module that is recomputed stops once it has all that backward needs. A graph recomputes single operators.
    if aligned and mine[0].recomputed and not (theirs[0].recomputed or in_graph(mine[0])):
        theirs = theirs[: theirs.index(aligned[-1][1]) + 1]
    unpaired = [op for op in (*mine, *theirs) if op not in paired] if len(paired) < len(mine) + len(theirs) else []
    is_regrouped = any(map(sums_gradients, unpaired))
    computing = [op for op in unpaired if not (is_transparent(op) or sums_gradients(op))]
    same_computation, mixed_lines = not computing, {op.origin.code for op in computing if op.origin and op.origin.code}
    pairs = []
    for first, second, level in aligned:
        same_line = level == 0 and first.origin is not None and first.origin.code not in mixed_lines
        certain = not unpaired or (not is_transparent(first) and (same_computation or same_line))
        certain &= first.line.op != REGION or (level == 0 and first.line.arguments == second.line.arguments)
        pairs.append((first, second, certain and not (is_regrouped and sums_gradients(first))))
    return pairs, [op for op in theirs if op not in paired] if unpaired else [], same_computation


def _differ_in_activation(mine: list[Record], theirs: list[Record]) -> bool:
    a, b = ({base_name(op.line.op) for op in side if not is_transparent(op)} for side in (mine, theirs))
    return len(a - b) == len(b - a) == 1 and a ^ b <= ACTIVATIONS


def _pair_loose_regions(
    graph: Sequence[Record], eager: Sequence[Record], distances: Distances
) -> Iterable[tuple[Record, Record]]:
    """Outside every module no edge checks a region, so it takes the nearest result of its own source line."""
    by_line: dict[Hashable, list[Record]] = defaultdict(list)
    for record in eager:
        if record.op != REGION and record.outputs and record.code:
            by_line[record.phase, record.code, record.outputs[0].shape].append(record)
    for region in graph:
        if region.op == REGION and region.phase == "forward" and region.outputs:
            result = region.outputs[:1]
            if others := by_line[region.phase, region.code, result[0].shape]:
                partner = min(reversed(others), key=lambda other: _apart(result, other.outputs[:1], distances))
                others.remove(partner)
                yield region, partner


def _name(record: Record) -> Hashable:
    return base_name(record.line.op)


def _shapes(record: Record) -> Hashable:
    shapes = [value.content.line.shape for value in (*record.inputs, *record.outputs)]
    return base_name(record.line.op), record.line.node, tuple(shapes)


def _exact(record: Record) -> Hashable:
    """The line's text rather than its number: the two runs may use different versions of a file."""
    origin = record.origin
    return _shapes(record), origin and (origin.file.rpartition(os.sep)[2], origin.code or origin.line)
