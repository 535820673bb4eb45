"""Pairs the values of two calls that belong together: by argument path, and where paths mean nothing, by content."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from npu_probe.analysis.calls import in_graph, inputs_read, is_described, is_stage, is_update
from npu_probe.analysis.distance import Distances
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value

Port = tuple[Value | None, Value | None]  # the target's value and the reference's; None where only one run has it
_Partners = dict[Value, Value]

_UNRELATED = 0.25  # where a value may have no partner at all, one this far off is taken for another value


def pair_ports(target: Record, reference: Record, distances: Distances) -> tuple[list[Port], list[Port]]:
    """The inputs of two calls, and their outputs."""
    if target.line.kind == "op":
        if fmt.REGION in (target.line.op, reference.line.op) and target.line.op != reference.line.op:
            # None of a region's inputs is an argument of the one operator that it is paired with.
            return _listed(target.inputs, reference.inputs, {}), by_path(target.outputs, reference.outputs)
        return by_path(inputs_read(target), inputs_read(reference)), by_path(target.outputs, reference.outputs)
    if target.line.kind == "module" and (target.line.flags or reference.line.flags):
        if is_stage(target) or is_described(target):
            return _of_stages(target, reference, distances)
        if target.line.phase == "forward" and (in_graph(target) or in_graph(reference)):
            return _of_compiled(target, reference, distances)
    named = is_update(target)
    return by_path(target.inputs, reference.inputs, named), by_path(target.outputs, reference.outputs, named)


def by_path(target: Sequence[Value], reference: Sequence[Value], named: bool = False) -> list[Port]:
    """Where the paths differ, as between `output` and `output.0`, the rest pair by order and shape.

    Paths that are `named` after parameters, as those of `.grad` always are, pair only within one module.
    """
    if len(target) == len(reference) and all(a.path == b.path for a, b in zip(target, reference, strict=True)):
        return list(zip(target, reference, strict=True))
    theirs = dict(_numbered(reference))
    partners = {value: theirs[path] for path, value in _numbered(target) if path in theirs}
    taken = {*partners, *partners.values()}
    rest: dict[str | None, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((target, reference)):
        for value in values:
            if value not in taken:
                is_named = named or value.path.endswith(".grad")
                rest[value.path.removesuffix(".grad").rpartition(".")[0] if is_named else None][side].append(value)
    for mine, others in rest.values():
        if [(v.shape, v.role) for v in mine] == [(v.shape, v.role) for v in others]:
            partners.update(zip(mine, others, strict=True))
        elif (first := _first_result(mine)) and (second := _first_result(others)):
            partners[first] = second
    return _listed(target, reference, partners)


def _first_result(values: list[Value]) -> Value | None:
    """A module may give its result alone in one run, and as the first of several in the other."""
    return next((value for value in values if value.path in ("output", "output.0")), None)


def _listed(target: Sequence[Value], reference: Sequence[Value], partners: _Partners) -> list[Port]:
    taken = set(partners.values())
    return [*((v, partners.get(v)) for v in target), *((None, v) for v in reference if v not in taken)]


def _numbered(values: Sequence[Value]) -> Iterator[tuple[tuple[str, int], Value]]:
    """A module's argument and its buffer can have one name. The buffer is the later one, and is always there."""
    seen: dict[str, int] = {}
    for value in reversed(values):
        seen[value.path] = seen.get(value.path, 0) + 1
        yield (value.path, seen[value.path]), value


def _apart(a: Value, b: Value, distances: Distances) -> float:
    distance = distances.between(a.content, b.content)
    return math.inf if distance is None else distance.symmetric


# Compiled graphs


def _of_compiled(target: Record, reference: Record, distances: Distances) -> tuple[list[Port], list[Port]]:
    """A graph knows which values cross a module's edge, but not as which arguments. Their content tells."""

    def ports(mine: list[Value], theirs: list[Value], may_be_absent: bool) -> list[Port]:
        unnamed = [[v for v in side if v.role == "activation" and not v.written] for side in (mine, theirs)]
        partners = _nearest_taps(unnamed[0], unnamed[1], distances, may_be_absent)
        rest = [[v for v in side if v.role != "activation" or v.written] for side in (mine, theirs)]
        return _listed(unnamed[0], unnamed[1], partners) + by_path(rest[0], rest[1])

    return ports(target.inputs, reference.inputs, True), ports(target.outputs, reference.outputs, False)


def _nearest_taps(mine: list[Value], theirs: list[Value], distances: Distances, may_be_absent: bool) -> _Partners:
    candidates = []
    for value in (v for v in mine if v.status != fmt.FUSED):
        rivals, others = ([v for v in each if _may_be(v, value)] for each in (mine, theirs))
        doubtful = any(v.status == fmt.FUSED for v in rivals + others) or (may_be_absent and len(rivals) != len(others))
        for other in (v for v in others if v.status != fmt.FUSED):
            if (apart := _apart(value, other, distances)) < _UNRELATED or not doubtful:
                candidates.append((apart, value, other))
    partners: _Partners = {}
    for _, value, other in sorted(candidates, key=lambda candidate: candidate[0]):
        if value not in partners and other not in partners.values():
            partners[value] = other
    return partners


def _may_be(a: Value, b: Value) -> bool:
    sizes_fit = len(a.shape) == len(b.shape) and all(
        x == y or -1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True)
    )
    return sizes_fit and is_discrete(a.dtype) == is_discrete(b.dtype)


# Stages and described kernels


def _of_stages(target: Record, reference: Record, distances: Distances) -> tuple[list[Port], list[Port]]:
    """A `with` block only numbers its values, and a kernel's description may name them anew."""
    sides = (target.inputs, reference.inputs), (target.outputs, reference.outputs)
    if all([v.path for v in mine] == [v.path for v in theirs] for mine, theirs in sides):
        return by_path(*sides[0]), by_path(*sides[1])
    by_name = is_described(target) and is_described(reference)
    inputs = _listed(*sides[0], _nearest(*sides[0], distances, by_name))
    outputs = _listed(*sides[1], _in_order(*sides[1], distances, by_name))
    return inputs, [(a, b) for a, b in outputs if (a and b) or not _is_inner(a or b)]


def _is_inner(value: Value | None) -> bool:
    return value is not None and value.path.startswith("inner.")


def _form(value: Value) -> tuple[tuple[int, ...], bool]:
    return tuple(size for size in value.shape if size != 1), is_discrete(value.dtype)


def _same_names(mine: list[Value], theirs: list[Value], by_name: bool) -> _Partners:
    return {value: other for value in mine for other in theirs if by_name and other.path == value.path}


def _nearest(mine: list[Value], theirs: list[Value], distances: Distances, by_name: bool) -> _Partners:
    """Inputs come in any order, and one that is wrong shows in the results too."""
    partners = _same_names(mine, theirs, by_name)
    pairs = [(value, other) for value in mine for other in theirs if _form(value) == _form(other)]
    for value, other in sorted(pairs, key=lambda pair: _apart(pair[0], pair[1], distances)):
        if value not in partners and other not in partners.values():
            partners[value] = other
    return partners


def _in_order(mine: list[Value], theirs: list[Value], distances: Distances, by_name: bool) -> _Partners:
    """Results of one shape pair by their order. By content, two that were swapped would pass."""
    partners = _same_names(mine, theirs, by_name)
    groups: dict[object, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((mine, theirs)):
        for value in values:
            if value not in partners and value not in partners.values():
                groups[_form(value)][side].append(value)
    for first, second in groups.values():
        fewer, more = sorted((first, second), key=len)
        spare = sorted(filter(_is_inner, more), key=lambda v: min((_apart(v, o, distances) for o in fewer), default=0))
        while spare and len(more) > len(fewer):
            more.remove(spare.pop())
        partners.update(zip(first, second, strict=False))
    left = [
        [v for v in side if v not in partners and v not in partners.values() and not _is_inner(v)]
        for side in (mine, theirs)
    ]
    return partners | ({left[0][0]: left[1][0]} if len(left[0]) == len(left[1]) == 1 else {})
