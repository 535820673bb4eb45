"""Which modules of a port stand for which of the original: those that hold the same weights, then those between."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from npu_probe.analysis.align.ported.edges import SAMPLES, Calls, Edges
from npu_probe.layouts.ports.cuts import channel_axis
from npu_probe.layouts.ports.tree import Tree, activations, own_parameters
from npu_probe.layouts.ports.weights import Link, kind_of
from npu_probe.layouts.sequences import align
from npu_probe.storage.records import Record

Trees = tuple[Tree, Tree]


class Fused(NamedTuple):
    """A module whose result is that of several on the other side, side by side."""

    side: int
    module: str
    links: list[Link]  # one for each part, in the order in which the parts run


class Partners(NamedTuple):
    """The modules of two runs that belong together."""

    pairs: dict[str, str]  # the reference's module for each of the target's
    fused: list[Fused]


def pair_modules(trees: Trees, links: Sequence[Link], pinned: Collection[str], edges: Edges) -> Partners:
    """The `pinned` modules pair by their names."""
    fused = _fused(trees, links)
    matcher = _Matcher(trees, edges)
    for each in fused:
        matcher.taken[each.side].add(each.module)
        matcher.taken[1 - each.side].update(link.part.module for link in each.links)
    matcher.add((path, path) for path in trees[0].calls if path in pinned and path in trees[1].calls)
    roots = [tree.children[None] for tree in trees]
    matcher.add(zip(*roots, strict=True) if len(roots[0]) == len(roots[1]) == 1 else ())
    matcher.pair_holders(links)
    matcher.pair_between(None, None)
    return Partners(matcher.pairs, fused)


def _fused(trees: Trees, links: Sequence[Link]) -> list[Fused]:
    wholes: dict[tuple[int, str], list[Link]] = defaultdict(list)
    for link in links:
        if link.cut and link.whole.is_matrix:
            wholes[link.side, link.whole.module].append(link)
    order = {weight: place for tree in trees for place, weight in enumerate(tree.weights)}
    found = []
    for (side, module), parts in wholes.items():
        results = activations(trees[side].calls[module][0].outputs, True)
        is_split = len({link.part.module for link in parts}) == len(parts) > 1 == len({link.whole for link in parts})
        has_channels = results and parts[0].cut and channel_axis(results[0].content, parts[0].cut) is not None
        if is_split and has_channels and all("." not in link.part.path for link in parts):
            found.append(Fused(side, module, sorted(parts, key=lambda link: order[link.part])))
    return found


class _Matcher:
    """The pairs so far."""

    def __init__(self, trees: Trees, edges: Edges) -> None:
        self.pairs: dict[str, str] = {}
        self.taken: tuple[set[str], set[str]] = set(), set()
        self._trees, self._edges = trees, edges
        self._weighted: tuple[set[str], set[str]] = set(), set()  # the modules with a linked weight in them
        self._agreements: dict[Hashable, list[int]] = defaultdict(list)

    def add(self, pairs: Iterable[tuple[str, str]]) -> None:
        for mine, theirs in pairs:
            if mine not in self.taken[0] and theirs not in self.taken[1]:
                self.pairs[mine] = theirs
                self.taken[0].add(mine)
                self.taken[1].add(theirs)

    def pair_holders(self, links: Sequence[Link]) -> None:
        """Modules pair that enclose the same links. A wrapper encloses those of its child, so there may be a choice."""
        chains: dict[frozenset[Link], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, tree in enumerate(self._trees):
            inside: dict[str, list[Link]] = defaultdict(list)
            for link in links:
                for path in tree.around(link.of(side).module):
                    inside[path].append(link)
            self._weighted[side].update(inside)
            for path in (each for each in tree.calls if each in inside and each not in self.taken[side]):
                chains[frozenset(inside[path])][side].append(path)
        for mine, theirs in chains.values():
            while mine and theirs:
                options = [(a, b) for a in mine for b in theirs] if len(mine) != len(theirs) else []
                a, b = max(options, key=self._likeness, default=(mine[0], theirs[0]))
                self.add([(a, b)])
                i, j = mine.index(a), theirs.index(b)
                self.add(zip(mine[:i], theirs[:j], strict=False))
                mine, theirs = mine[i + 1 :], theirs[j + 1 :]
        same = [path for path in self._trees[0].calls if path in self._weighted[0] and path in self._weighted[1]]
        self.add((path, path) for path in same)

    def _likeness(self, pair: tuple[str, str]) -> tuple[int, bool, bool]:
        a, b = self._first_calls(*pair)
        return self._agreement(*pair), a.op == b.op, bool(own_parameters(a)) == bool(own_parameters(b))

    def pair_between(self, mine: str | None, theirs: str | None) -> None:
        """Pairs the modules without linked weights in two that belong together, and so on inside those."""
        (first, paired), (second, _) = self._inside(0, mine), self._inside(1, theirs)
        keys = [lambda each: (each[0].rpartition(".")[2], each[1]), lambda each: each[1]]
        for (a, _), (b, _), level in align(first, second, keys):
            ops = {call.op for call in self._first_calls(a, b)}
            if (level == 0 and len(ops) == 1) or self._agreement(a, b) >= 2 + level:
                self.add([(a, b)])
        namesakes = {a for a, _ in first} & {b for b, _ in second}
        self.add((a, a) for a in namesakes if len({call.op for call in self._first_calls(a, a)}) == 1)
        for path in (*paired, *(a for a, _ in first if a in self.pairs)):
            self.pair_between(path, self.pairs[path])

    def _inside(self, side: int, module: str | None) -> tuple[list[tuple[str, Hashable]], list[str]]:
        """The free modules in its own code, with the sizes of their first input and result, and the paired ones."""
        tree, free, paired = self._trees[side], list[tuple[str, Hashable]](), list[str]()
        unvisited = tree.children[module][::-1]
        while unvisited:
            path = unvisited.pop()
            if path in self.taken[side]:
                paired += [path] * (side == 0 and path in self.pairs)
            elif path in self._weighted[side]:
                unvisited += tree.children[path][::-1]
            else:
                call = tree.calls[path][0]
                ends = activations(call.inputs), activations(call.outputs, True)
                free.append((path, tuple(values[0].content.size if values else 0 for values in ends)))
        return free, paired

    def _agreement(self, mine: str, theirs: str) -> int:
        """2 if the first inputs agree in some call of their kind, and 1 more if the first results do."""
        a, b = self._first_calls(mine, theirs)
        scores = self._agreements[kind_of(mine), kind_of(theirs), a.op, b.op]
        if len(scores) < SAMPLES and 3 not in scores:
            calls = Calls((a, b))
            calls.inputs = self._edges.choose([calls], False)
            calls.results = self._edges.choose([calls], True)
            ends = ((2, calls.inputs, calls.values(0, False)), (1, calls.results, calls.values(0, True)))
            scores.append(
                sum(
                    points
                    for points, edges, values in ends
                    if any(edge.agrees and values[0].path in edge.terms[0].paths for edge in edges)
                )
            )
        return max(scores)

    def _first_calls(self, mine: str, theirs: str) -> tuple[Record, Record]:
        return self._trees[0].calls[mine][0], self._trees[1].calls[theirs][0]
