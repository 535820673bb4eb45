"""Gives all paired calls their edges, and tells a convention from a fault.

One model scales its embeddings inside the module, and another outside. Such an edge differs in every layer, and yet the
runs agree again right behind it. It is not compared, and the module around it answers for it.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from npu_probe.analysis.align.ported.edges import SAMPLES, Calls, Edge, Edges
from npu_probe.analysis.thresholds import FORWARD_MARGIN
from npu_probe.layouts.ports.weights import kind_of
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.records import Record


def choose_edges(pairs: Sequence[Calls], edges: Edges) -> list[tuple[Calls, Edge]]:
    """Give the calls in the target's order. Returns the conventions, each with its first call."""
    first: dict[Edge, Calls] = {}
    for are_results in (False, True):
        kinds: dict[Hashable, list[Calls]] = defaultdict(list)
        for calls in pairs:
            kinds[_signature(calls, are_results)].append(calls)
        for members in kinds.values():
            chosen = edges.choose(members[:SAMPLES], are_results)
            first |= dict.fromkeys(chosen, members[0])
            for calls in members:
                calls.inputs, calls.results = (calls.inputs, chosen) if are_results else (chosen, ())
    doubtful = [(calls, edge) for edge, calls in first.items() if not edge.agrees and not calls.is_root]
    witnesses = _Witnesses(pairs, edges) if doubtful else None
    for calls, edge in doubtful:
        a, b = calls.records
        is_same_code = edge.is_result and a.op == b.op and not calls.cut and all(each.agrees for each in calls.inputs)
        edge.is_convention = not is_same_code and witnesses is not None and witnesses.agree_behind(calls, edge)
    return [(calls, edge) for calls, edge in doubtful if edge.is_convention]


def _signature(calls: Calls, are_results: bool) -> Hashable:
    ends = tuple(
        (kind_of(record.module), record.op, *((v.path, len(v.shape)) for v in calls.values(side, are_results)))
        for side, record in enumerate(calls.records)
    )
    return ends, calls.cut is None, calls.is_root


class _Witnesses:
    """The edges behind a call that depend on it, as far as the edges of modules show that."""

    def __init__(self, pairs: Sequence[Calls], edges: Edges) -> None:
        self._edges = edges
        self._pairs = {calls.records[0]: calls for calls in pairs}
        self._inside: dict[Calls | None, list[Calls]] = defaultdict(list)
        for calls in pairs:
            self._inside[self._outer(calls.records[0])].append(calls)

    def agree_behind(self, calls: Calls, edge: Edge) -> bool:
        """Whether the next block is given what rounding explains, or else a module around it gives that."""
        found = self._edges.contents(calls, edge)
        outer = self._outer(calls.records[0])
        later = itertools.dropwhile(lambda each: each is not calls, self._inside[outer])
        for block in (each for each in later if each is not calls and self._inside.get(each)):
            given = block.values(0, False)
            if found and given and not is_discrete(given[0].dtype) and given[0].id >= found[0].line.id:
                if self._agree(block, block.inputs, calls):
                    return True
                break
        return any(self._agree(each, each.results, each) for each in itertools.islice(self._around(outer), 2))

    def _agree(self, calls: Calls, edges: Sequence[Edge], source: Calls) -> bool:
        """Whether the first of these edges holds no more error than the inputs of `source` explain."""
        first = [value.path for value in calls.values(0, bool(edges) and edges[0].is_result)[:1]]
        main = [edge for edge in edges if edge.agrees and list(edge.terms[0].paths[:1]) == first]
        given = [self._edges.error(source, edge) for edge in source.inputs if edge.agrees]
        values = (value for record in calls.records for value in (*record.inputs, *record.outputs))
        unit = max((UNITS.get(value.dtype, 0.0) for value in values), default=0.0)
        unit = max([unit, *(UNITS.get(f.partition(":")[2], 0.0) for r in calls.records for f in r.flags)])
        return any(self._edges.error(calls, edge) <= FORWARD_MARGIN * (max(given, default=0.0) + unit) for edge in main)

    def _around(self, calls: Calls | None) -> Iterator[Calls]:
        """These calls, and those around them as long as their own results are in doubt."""
        while calls is not None:
            yield calls
            calls = None if any(edge.agrees for edge in calls.results) else self._outer(calls.records[0])

    def _outer(self, record: Record) -> Calls | None:
        outer = record.parent
        while outer is not None and outer not in self._pairs:
            outer = outer.parent
        return None if outer is None else self._pairs[outer]
