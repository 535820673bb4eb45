"""Rewrites the records of a port and its original, so that the calls which belong together look alike.

Both get the target's names and shapes. A fused call is split into one for each part, so that a fault in one part is not
diluted by the others. A weight whose module has no partner is compared at the nearest call around it that has one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from npu_probe.analysis.align.ported.backward import Backward
from npu_probe.analysis.align.ported.conventions import choose_edges
from npu_probe.analysis.align.ported.edges import Calls, Edge, Edges
from npu_probe.analysis.align.ported.modules import Fused, Partners, Trees
from npu_probe.analysis.align.ported.parameters import Parameters, is_measurable
from npu_probe.analysis.align.ported.routing import Routers
from npu_probe.analysis.calls import is_update
from npu_probe.layouts.copies import copy_of
from npu_probe.layouts.ports.tree import activations
from npu_probe.layouts.ports.weights import Link
from npu_probe.layouts.sequences import align
from npu_probe.storage.records import Record, Value

_Values = tuple[list[Value], list[Value]]


class Twins:
    """It changes the records that it is given, which must be copies. `records` has each side's new ones."""

    def __init__(
        self,
        sides: Sequence[list[Record]],
        trees: Trees,
        links: Sequence[Link],
        partners: Partners,
        edges: Edges,
        parameters: Parameters,
    ) -> None:
        self._sides, self._trees, self._edges, self._parameters = sides, trees, edges, parameters
        self._roots = _paired_roots(trees)
        self._replaced: dict[Record, list[Record]] = {}
        self.backward = Backward(sides, trees, edges, parameters)
        self._links: dict[tuple[str, str], list[Link]] = defaultdict(list)  # by the two modules
        self._placed: set[Link] = set()
        self.pairs: list[Calls] = []
        self.changed: set[Record] = set()  # the forward calls whose values are not just as they were
        for link in links:
            self._links[link.of(0).module, link.of(1).module].append(link)
        for mine, theirs in partners.pairs.items():
            own = (link for link in self._links[mine, theirs] if link.cut and link.whole.is_matrix)
            cuts = ((each.cut, each.side) for each in own if each.cut and not (each.cut.is_all and each.cut.is_range))
            cut, whole = next(cuts, (None, 1))
            for records in self._zipped([(0, mine), (1, theirs)]):
                self.pairs.append(Calls((records[0], records[1]), cut, whole))
        splits = [split for fused in partners.fused for split in self._split(fused)]
        places = {record: place for place, record in enumerate(self.records[0])}
        self.pairs.sort(key=lambda calls: places[calls.records[0]])
        self.conventions = choose_edges(self.pairs, edges)
        self.parts = {calls for _, parts in splits for calls in parts}
        for backward, parts in splits:
            for anchor, joined in self.backward.joined(backward, parts):
                self._replaced.setdefault(anchor, [anchor]).append(joined)
        self.routers = Routers(sides)
        for calls in self.pairs:
            self._rewrite(calls)
            self.routers.add_choices(calls)
        self.hoisted = self._hoist(links, partners)
        self._rewrite_parameters()

    @property
    def records(self) -> list[list[Record]]:
        return [[new for old in side for new in self._replaced.get(old, [old])] for side in self._sides]

    # Calls

    def _zipped(self, modules: Sequence[tuple[int, str]]) -> Iterator[tuple[Record, ...]]:
        """The calls of these modules in order, within each root call in which all are called equally often."""
        by_root: dict[int | None, list[list[Record]]] = defaultdict(lambda: [[] for _ in modules])
        for place, (side, module) in enumerate(modules):
            for record in self._trees[side].calls[module]:
                if (side, record.root) in self._roots:
                    by_root[self._roots[side, record.root]][place].append(record)
        for calls in by_root.values():
            if len(set(map(len, calls))) == 1:
                yield from zip(*calls, strict=True)

    def _split(self, fused: Fused) -> Iterator[tuple[list[Record], list[Calls]]]:
        """For each call whose result was saved: its backward records, and the pairs that stand for it."""
        modules = [(fused.side, fused.module), *((1 - fused.side, link.part.module) for link in fused.links)]
        for whole, *parts in self._zipped(modules):
            if not all(value.content.saved for value in activations(whole.outputs, True)[:1]):
                continue
            backward, pairs = self.backward.of[whole], []
            self._replaced |= {record: [] for record in (whole, *backward)}
            for number, (link, part) in enumerate(zip(fused.links, parts, strict=True)):
                clone = copy_of(whole)
                clone.line.call = (whole.call or 0) * len(parts) + number
                self._replaced[whole].append(clone)
                for record in backward:
                    part_of_record = copy_of(record)
                    part_of_record.forward = clone
                    self.backward.of[clone].append(part_of_record)
                    self._replaced[record].insert(0, part_of_record)
                pairs.append(Calls((part, clone) if fused.side else (clone, part), link.cut, fused.side))
            self.pairs += pairs
            yield backward, pairs

    def _rewrite(self, calls: Calls) -> None:
        mine, theirs = calls.records
        links = self._links[mine.module, theirs.module]
        before = [{v.content for v in (*record.inputs, *record.outputs)} for record in calls.records]
        self._replaced |= {record: [] for record in self.backward.rewrite(calls, links, calls in self.parts)}
        inputs, results = self._activations(calls, calls.inputs), self._activations(calls, calls.results)
        used = [{path for edge in calls.inputs for path in edge.terms[0].paths}]
        used += [{path for edge in calls.results for path in edge.terms[side].paths} for side in (0, 1)]
        inputs[0].extend(v for v in calls.values(0, False) if v.path not in used[0])
        for side, record in enumerate(calls.records):
            results[side].extend(v for v in calls.values(side, True) if calls.is_root and v.path not in used[1 + side])
            results[side].extend(value for value in record.outputs if value.written)
        constants = self._constants(calls, links)
        for side, record in enumerate(calls.records):
            record.inputs, record.outputs = inputs[side] + constants[side], results[side]
            if before[side] != {v.content for v in (*record.inputs, *record.outputs)}:
                self.changed.add(record)
        # A number of heads tells the judge that this is attention, whichever side has it.
        mine.line.arguments = theirs.line.arguments | mine.line.arguments
        theirs.line.arguments = mine.line.arguments | theirs.line.arguments
        if any(link.cut for link in links):  # their sizes are meant to differ
            theirs.line.arguments |= {name: size for name, size in mine.line.arguments.items() if type(size) is int}
        if mine.op != theirs.op and not calls.is_root:
            mine.line.returned = theirs.line.returned = {}

    def _activations(self, calls: Calls, edges: Sequence[Edge]) -> _Values:
        """An input that is not compared stays as an unknown value, so that the call inherits its caller's error."""
        found: _Values = [], []
        for edge in edges:
            contents = self._edges.contents(calls, edge)
            if contents is None or (edge.is_convention and edge.is_result):
                continue
            if edge.is_convention:
                unknown = (self._edges.forms.unknown(each, contents[0].line.shape) for each in contents)
                contents = next(unknown), next(unknown)
            for side in (0, 1):
                sources = calls.sources(edge, side)
                is_written = not edge.is_result and any(value and value.written for value in sources)
                found[side].append(Value(edge.path, contents[side], "activation", is_written))
                self._edges.taken.carry(sources, [] if edge.is_convention else found[side][-1:])
        return found

    def _constants(self, calls: Calls, links: Sequence[Link]) -> _Values:
        """The linked parameters of two calls, and the buffers that have one name and shape."""
        found: _Values = [], []
        held = [{(v.path, v.role): v for v in record.inputs if v.role != "activation"} for record in calls.records]
        for link in filter(is_measurable, links):
            values = [held[side].get((link.of(side).path, "parameter")) for side in (0, 1)]
            for side, value in enumerate(values if all(values) else ()):
                assert value is not None
                content = self._parameters.content(link, side, value.content)
                found[side].append(Value(link.of(0).path, content, value.role, value.written))
                self._placed.add(link)
        for key, value in held[0].items():
            if value.role == "buffer" and (other := held[1].get(key)) and other.shape == value.shape:
                found[0].append(value)
                found[1].append(other)
        return found

    # Parameters

    def _hoist(self, links: Sequence[Link], partners: Partners) -> set[str]:
        """Returns the target's names of the weights that are compared at another module's call."""
        first = {calls.records[0].module: calls for calls in reversed(self.pairs) if calls not in self.parts}
        hoisted = set()
        for link in (each for each in links if each not in self._placed):
            self.backward.lost_shares[link.of(0).name] = None
            calls = next((first[path] for path in self._trees[0].around(link.of(0).module) if path in first), None)
            if calls and is_measurable(link) and link.part.is_seen and link.whole.is_seen:
                hoisted.add(link.of(0).name)
                for side, record in enumerate(calls.records):
                    content = self._parameters.content(link, side, link.of(side).content)
                    record.inputs.append(Value(self._parameters.name(link), content, "parameter", False))
        return hoisted

    def _rewrite_parameters(self) -> None:
        for side, records in enumerate(self.records):
            for record in records:
                if is_update(record):
                    record.inputs = list(self._parameters.by_name(side, record.inputs))
                    record.outputs = list(self._parameters.by_name(side, record.outputs))
                elif record.kind == "module" and record.phase == "backward":
                    sums = self._parameters.by_name(side, [value for value in record.outputs if value.written])
                    record.outputs = [*(value for value in record.outputs if not value.written), *sums]

    def unchecked_gradients(self) -> list[str]:
        """The linked parameters that have a gradient or an update which no pair of records shows."""
        backward = [r for side in self.records for r in side if r.kind == "module" and r.phase == "backward"]
        has_sums = any(value.written for record in backward for value in record.outputs)
        return [*self._parameters.unmeasured, *(self.backward.lost_shares if backward and not has_sums else ())]


def _paired_roots(trees: Trees) -> dict[tuple[int, int | None], int | None]:
    """For each side's numbers of root calls, the target's. Extra ones are taken for warm-ups, which come first."""
    roots = [{call.root: call for path in tree.children[None] for call in tree.calls[path]} for tree in trees]
    mine, theirs = (sorted(each.values(), key=lambda call: -(call.root or 0)) for each in roots)
    pairs = list(zip(mine, theirs, strict=False))
    if len(mine) != len(theirs):
        keys = [
            lambda call: tuple(value.fingerprint for value in activations(call.inputs)[:1]),
            lambda call: tuple(value.content.size for value in activations(call.inputs)[:1]),
        ]
        pairs = [(a, b) for a, b, _ in align(mine, theirs, keys)]
    return {(side, pair[side].root): pair[0].root for pair in pairs for side in (0, 1)}
