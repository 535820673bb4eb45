"""Rewrites the backward records of a port and its original, by the edges that were chosen for their forward calls."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from npu_probe.analysis.align.ported.edges import Calls, Edge, Edges, Form, value_at
from npu_probe.analysis.align.ported.modules import Trees
from npu_probe.analysis.align.ported.parameters import Parameters, is_measurable
from npu_probe.layouts.copies import copy_of
from npu_probe.layouts.ports.cuts import joined_results, unused_rows
from npu_probe.layouts.ports.tree import activations
from npu_probe.layouts.ports.weights import Link
from npu_probe.storage.records import Content, Record, Value

_Values = list[list[Value]]  # on each side
_Found = list[list[Content]]


class Backward:
    """`of` has the backward records of each forward call, one for each pass."""

    def __init__(self, sides: Sequence[list[Record]], trees: Trees, edges: Edges, parameters: Parameters) -> None:
        self.of: dict[Record, list[Record]] = defaultdict(list)
        self.lost_shares: dict[str, None] = {}  # parameters whose gradients were left out of a call
        self._edges, self._parameters = edges, parameters
        self._from_reader: dict[tuple[Content, int], Content] = {}  # by activation and pass: from a call that read it
        for tree, records in zip(trees, sides, strict=True):
            for record in records:
                if record.kind == "module" and record.phase == "backward" and (forward := record.forward):
                    # With reentrant checkpointing, the backward pass belongs to the repetition of a call.
                    calls = tree.calls.get(forward.module, []) if forward.recomputed else []
                    if len(calls := [each for each in calls if each.root == forward.root]) == 1:
                        record.forward = forward = calls[0]
                    self.of[forward].append(record)
            for forward in (record for record in records if record in self.of):
                for number, record in enumerate(self.of[forward]):
                    for given in activations(forward.inputs):
                        if (gradient := value_at(record.outputs, given.path)) is not None:
                            self._from_reader[given.content, number] = gradient.content

    def rewrite(self, calls: Calls, links: Sequence[Link], is_part: bool) -> list[Record]:
        """Call it before the forward records are rewritten. Returns the backward ones that cannot be compared."""
        mine, theirs = (self.of[record] for record in calls.records)
        if len(mine) == len(theirs) and (calls.is_root or any(not edge.is_convention for edge in calls.results)):
            for number, records in enumerate(zip(mine, theirs, strict=True)):
                self._rewrite(calls, records, number, links, is_part)
        elif mine and theirs and not calls.is_root:
            self.lost_shares |= dict.fromkeys(link.of(0).name for link in links)
            return [*mine, *theirs]
        return []

    def _rewrite(
        self, calls: Calls, records: Sequence[Record], number: int, links: Sequence[Link], is_part: bool
    ) -> None:
        given, made = ([list[Value](), list[Value]()] for _ in range(2))
        results = [edge for edge in calls.results if not edge.is_convention]
        handed_on = [edge for edge in results if any(term.is_handed_on for term in edge.terms)]
        for edge in (each for each in results if each not in handed_on):
            sources = _at([term.paths for term in edge.terms], [record.inputs for record in records])
            self._add(calls, edge, sources, self._of_sum(_distinct(sources)), given)
        for edge in (each for each in calls.inputs if not (each.is_convention or is_part)):
            sources = _at([term.paths for term in edge.terms], [record.outputs for record in records])
            found = _distinct(sources)
            if handed_on and all(found) and any(term.form is Form.SUM for term in edge.terms):
                found = self._with_residual(calls, handed_on[0], records, number, found)
            self._add(calls, edge, sources, found, made)
        for link in links:
            for side, record in enumerate(records):
                value = value_at(record.outputs, link.of(side).path)
                if value and is_measurable(link):
                    made[side].append(_gradient(link.of(0).path, self._parameters.content(link, side, value.content)))
                elif value:
                    self.lost_shares[link.of(0).name] = None
        for side, record in enumerate(records):
            record.inputs, record.outputs = given[side], made[side] + [v for v in record.outputs if v.written]

    def _add(self, calls: Calls, edge: Edge, sources: _Values, found: _Found, into: _Values) -> None:
        """Each term of a sum has the sum's gradient. One that only one side has stays, and is the judge's to find."""
        if not all(found):
            for side in (0, 1):
                into[side] += [_gradient(edge.path, content) for content in found[side][:1]]
                self._edges.taken.carry(sources[side], into[side][-1:] * bool(found[side]))
            return
        for number in range(max(map(len, found))):
            contents = self._edges.alike(calls, edge, *([each[min(number, len(each) - 1)]] for each in found))
            for side in (0, 1):
                into[side].append(_gradient(edge.path + " (other term)" * number, contents[side]))
                self._edges.taken.carry(sources[side], into[side][-1:])

    def _of_sum(self, found: _Found) -> _Found:
        """A block may compute one term of its result from the other, whose gradient then holds more than the sum's."""
        if max(map(len, found)) < 2 or not all(found):
            return found
        pairs = itertools.product(*found)
        return [[content] for content in min(pairs, key=lambda pair: self._edges.apart(*pair))]

    def _with_residual(self, calls: Calls, edge: Edge, records: Sequence[Record], number: int, found: _Found) -> _Found:
        """A norm that hands its sum on also passes that sum's gradient back, so the plain norm's gets it added."""
        side = int(edge.terms[0].is_handed_on)
        path = edge.terms[side].paths[0]
        arriving, result = value_at(records[side].inputs, path), value_at(calls.records[side].outputs, path)
        if arriving is None or result is None:
            return found
        passing: Content | None = arriving.content
        if arriving.fingerprint == found[side][0].summary.fingerprint:  # it holds the norm's own share already
            passing = self._from_reader.get((result.content, number))
        if passing is None or passing.size != found[1 - side][0].size:
            return [[], []]
        found[1 - side] = [self._edges.forms.summed([found[1 - side][0], passing], found[side][0])]
        return found

    def joined(self, backward: list[Record], parts: list[Calls]) -> Iterator[tuple[Record, Record]]:
        """Calls for the gradient of a fused module's input, the sum of the parts', and the calls that they follow."""
        first, cuts = parts[0], [calls.cut for calls in parts if calls.cut]
        side, passes = first.whole, [self.of[calls.records[1 - first.whole]] for calls in parts]
        is_whole = not len(unused_rows(cuts)) and all(calls.inputs and calls.results for calls in parts)
        if not is_whole or any(len(each) != len(backward) for each in passes):
            return
        for whole, *records in zip(backward, *passes, strict=True):
            arriving = [record.inputs[0].content for record in (whole, *records) if record.inputs]
            shares = [
                value.content
                for calls, record in zip(parts, records, strict=True)
                if (value := value_at(record.outputs, calls.inputs[0].terms[1 - side].paths[0]))
            ]
            total = value_at(whole.outputs, first.inputs[0].terms[side].paths[0])
            if total is None or not len(shares) == len(parts) == len(arriving) - 1:
                continue
            if sum(each.size for each in arriving[1:]) != arriving[0].size or not all(each.saved for each in arriving):
                continue
            ends = [[total.content], [self._edges.forms.summed(shares, total.content)]]
            made = self._edges.alike(first, first.inputs[0], ends[side], ends[1 - side])
            given = arriving[0], joined_results(list(zip(arriving[1:], cuts, strict=True)), arriving[0])
            last = max(records, key=lambda record: max(value.id for value in record.outputs))
            for own, anchor, source, content in (
                (side, whole, whole, given[0]),
                (1 - side, last, records[0], given[1]),
            ):
                joined = copy_of(source)
                joined.forward, joined.module = first.records[own], first.records[0].module
                joined.line.call = -1 - (first.records[0].call or 0)
                joined.inputs, joined.outputs = (
                    [_gradient("output", content)],
                    [_gradient(first.inputs[0].path, made[own])],
                )
                sources = [record.inputs[0] for record in ([whole] if own == side else records)]
                self._edges.taken.carry(sources, joined.inputs)
                yield anchor, joined


def _at(paths: list[tuple[str, ...]], values: _Values) -> _Values:
    return [[v for path in own if (v := value_at(side, path))] for side, own in zip(values, paths, strict=True)]


def _distinct(values: _Values) -> _Found:
    return [list({value.fingerprint or value: value.content for value in side}.values()) for side in values]


def _gradient(path: str, content: Content) -> Value:
    return Value(path, content, "gradient", False)
