"""Gives all paired calls their edges, and tells a convention from a fault.

One model scales its embeddings inside the module, and another outside. Such an edge differs in every layer, and yet the
runs agree again right behind it. It is not compared, and the module around it answers for it.

A wrong branch of a large residual stream looks the same, but its difference is still there, hidden by rounding.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from npu_probe.analysis.align.ported.edges import SAMPLES, Calls, Edge, Edges
from npu_probe.analysis.thresholds import FORWARD_MARGIN
from npu_probe.layouts.ports.weights import kind_of
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.records import Record

_UNDONE = 2.0  # how much smaller a difference must have become behind a convention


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
    for calls, edge in doubtful:  # what a module with a wrong result was given may be the cause
        if not edge.is_result and any(not (each.agrees or each.is_convention) for each in calls.results[:1]):
            edge.is_convention = False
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
                if witness := self._agreeing(block, block.inputs, calls):
                    return self._is_undone(calls, edge, (block, witness), outer)
                break
        for each in itertools.islice(self._around(outer), 2):
            if witness := self._agreeing(each, each.results, each):
                return self._is_undone(calls, edge, (each, witness), each)
        return False

    def _is_undone(self, calls: Calls, edge: Edge, witness: tuple[Calls, Edge], scope: Calls | None) -> bool:
        """Whether a result's difference would show at the witness, if it were added to the stream into `scope`."""
        found = self._edges.contents(calls, edge)
        if not (found and edge.is_result):
            return True
        streams = [*((scope, each) for each in (scope.inputs if scope else ()) if each.agrees), witness]
        for pair in filter(None, (self._edges.contents(at, each) for at, each in streams if at)):
            if pair[0].line.shape[-1:] == found[0].line.shape[-1:] and not is_discrete(pair[0].line.dtype):
                left = self._edges.error(*witness) * self._edges.distance(*pair).norm / math.sqrt(pair[0].size or 1)
                return self._edges.distance(*found).absolute / math.sqrt(found[0].size or 1) >= _UNDONE * left
        return True

    def _agreeing(self, calls: Calls, edges: Sequence[Edge], source: Calls) -> Edge | None:
        """The first of these edges, if it holds no more error than the inputs of `source` explain."""
        first = [value.path for value in calls.values(0, bool(edges) and edges[0].is_result)[:1]]
        main = [edge for edge in edges if edge.agrees and list(edge.terms[0].paths[:1]) == first]
        given = [self._edges.error(source, edge) for edge in source.inputs if edge.agrees]
        values = (value for record in calls.records for value in (*record.inputs, *record.outputs))
        unit = max((UNITS.get(value.dtype, 0.0) for value in values), default=0.0)
        unit = max([unit, *(UNITS.get(f.partition(":")[2], 0.0) for r in calls.records for f in r.flags)])
        allowed = FORWARD_MARGIN * (max(given, default=0.0) + unit)
        return next((edge for edge in main if self._edges.error(calls, edge) <= allowed), None)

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
