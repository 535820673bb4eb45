"""Links the weights of two implementations of one model.

Content says which *kinds* of weight belong together, such as `h.*.attn.qkv` and `layers.*.q_proj`. Within a kind, the
numbers in the paths say which do, and the order of execution places what is left. So a weight that was loaded into the
wrong layer, or not at all, is linked with the one that it should have been, and then differs from it.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from rapidfuzz.distance import Prefix

from npu_probe.layouts.ports.cuts import Cut, row_width, unused_rows
from npu_probe.layouts.ports.search import RowSearch, are_equal, equal_pairs, have_equal_statistics, is_constant
from npu_probe.layouts.ports.weights import Basis, Fusion, Link, Weight, kind_of, numbered, numbers_in
from npu_probe.layouts.sequences import align
from npu_probe.storage.records import Content


def link_weights(
    first: Sequence[Weight],
    second: Sequence[Weight],
    known: Iterable[Link] = (),
    pinned: Iterable[str] = (),
    fusions: Iterable[Fusion] = (),
) -> list[Link]:
    """Give each side in the order of execution. The `pinned` modules are linked by name, whatever they hold."""
    linker = _Linker(first, second)
    linker.keep(known)
    if linker.free(0) or linker.free(1):
        for fusion in fusions:
            linker.link_declared(*fusion)
        linker.link_namesakes(set(pinned))
        linker.link_by_content()
        linker.link_by_kind()
        linker.fill_wholes()
        linker.link_by_order()
        linker.link_vectors()
    return linker.links


def link_unordered(
    first: Sequence[Weight], second: Sequence[Weight], pinned: Iterable[str] = (), fusions: Iterable[Fusion] = ()
) -> list[Link]:
    """For checkpoints, which have no order of execution. What is left pairs by its name."""
    linker = _Linker(first, second)
    for fusion in fusions:
        linker.link_declared(*fusion)
    linker.link_namesakes(set(pinned))
    linker.link_by_content()
    linker.link_by_kind()
    linker.fill_wholes()
    linker.link_namesakes({weight.module for weight in first})
    linker.link_vectors()
    linker.link_constants()
    return linker.links


def link_by_content(first: Sequence[Weight], second: Sequence[Weight]) -> list[Link]:
    """Only the links that rest on names or content, which any other way of linking finds too."""
    linker = _Linker(first, second)
    linker.link_namesakes(set())
    linker.link_by_content()
    linker.link_vectors()
    return linker.links


class _Linker:
    """The links so far. A module's matrices *lead*, or else its first vector, and its other vectors follow them."""

    def __init__(self, first: Sequence[Weight], second: Sequence[Weight]) -> None:
        self.links: list[Link] = []
        self._sides, self._linked, self._rows = (first, second), set[Weight](), RowSearch()
        self._by_key = [{weight.key: weight for weight in side} for side in self._sides]
        self._siblings: dict[tuple[int, str], list[Weight]] = defaultdict(list)
        for side, weights in enumerate(self._sides):
            for weight in weights:
                self._siblings[side, _owner(weight)].append(weight)
        self._leading = {
            weight
            for weights in self._siblings.values()
            for weight in [each for each in weights if each.is_matrix] or weights[:1]
        }

    def free(self, side: int, leading: bool = False) -> list[Weight]:
        return [w for w in self._sides[side] if w not in self._linked and (w in self._leading or not leading)]

    def _add(self, links: Iterable[Link]) -> None:
        for link in links:
            self.links.append(link)
            self._linked |= {link.part, link.whole}

    def keep(self, known: Iterable[Link]) -> None:
        """Those of an earlier step, when updates had not yet moved the weights apart."""
        for link in known:
            part, whole = self._by_key[1 - link.side].get(link.part.key), self._by_key[link.side].get(link.whole.key)
            if part and whole and (part.shape, whole.shape) == (link.part.shape, link.whole.shape):
                self._add([replace(link, part=part, whole=whole)])

    # By names

    def link_declared(self, side: int, module: str, others: Sequence[str]) -> None:
        """The list gives the order of the parts. Content may only show them to be interleaved or transposed."""
        wholes, parts = (
            [w for name in names for w in self._siblings[s, name] if w in self._leading and w not in self._linked]
            for s, names in ((side, [module]), (1 - side, others))
        )
        found = [
            Link(parts[part], wholes[whole], side, Basis.NAME, cut)
            for part, whole, cut in self._rows.cuts(_contents(parts), _contents(wholes))
        ]
        in_order = _stacked(parts, wholes[0], side, Basis.NAME) if len(wholes) == 1 else []
        is_special = any(link.cut and (not link.cut.is_range or len(link.cut.whole) > 2) for link in found)
        is_special |= any(link.cut and link.cut.transposes_whole != link.cut.transposes_part for link in found)
        self._add(found if is_special or not in_order else in_order)

    def link_namesakes(self, pinned: set[str]) -> None:
        """A name is trusted where both sides have the same weights of its kind."""
        mine, theirs = self._by_key
        renumbered = {kind_of(".".join(key)) for key in mine.keys() ^ theirs.keys()}
        for weight in self.free(0, leading=True):
            other = theirs.get(weight.key)
            is_trusted = weight.module in pinned or kind_of(".".join(weight.key)) not in renumbered
            if other and other not in self._linked and is_trusted:
                self._add(self._between(weight, other, Basis.NAME))

    def _between(self, a: Weight, b: Weight, basis: Basis) -> list[Link]:
        """The link of two weights that are known to belong together, if their shapes allow one."""
        if not (_is_alike(a, b) and are_equal(a.content, b.content)):
            part, whole, side = (a, b, 1) if a.content.size <= b.content.size else (b, a, 0)
            for _, _, cut in self._rows.cuts([part.content], [whole.content]):
                return [Link(part, whole, side, basis, None if _is_plain(cut) else cut)]
        if not _is_alike(a, b):
            return _stacked([a], b, 1, basis)
        # Summaries cannot tell how the elements were moved, but only that they were.
        is_moved = a.is_seen and b.is_seen and a.is_matrix and not (a.content.saved and b.content.saved)
        if is_moved and have_equal_statistics(a.content, [b.content]) and not are_equal(a.content, b.content):
            return [Link(a, b, 1, basis, Cut(b.shape, a.shape, np.arange(a.shape[0])[::-1]))]
        return [Link(a, b, 1, basis)]

    # By content

    def link_by_content(self) -> None:
        mine, theirs = ([w for w in self.free(side, leading=True) if w.is_seen] for side in (0, 1))
        found = [Link(mine[a], theirs[b], 1, Basis.CONTENT) for a, b in equal_pairs(_contents(mine), _contents(theirs))]
        for side in (1, 0):
            taken = {weight for link in found for weight in (link.part, link.whole)}
            sides = [[w for w in each if w.is_matrix and w not in taken] for each in (mine, theirs)]
            parts, wholes = sides[1 - side], sides[side]
            found += [
                Link(parts[part], wholes[whole], side, Basis.CONTENT, None if _is_plain(cut) else cut)
                for part, whole, cut in self._rows.cuts(_contents(parts), _contents(wholes))
            ]
        kinds: dict[Hashable, list[Link]] = defaultdict(list)
        for link in _without_overlaps(found):
            kinds[link.side, kind_of(link.part.place), kind_of(link.whole.place), link.part.shape].append(link)
        for links in kinds.values():
            parts = sorted((link.part for link in links), key=lambda weight: numbers_in(weight.place))
            links.sort(key=lambda link: (numbers_in(link.whole.place), link.cut.rows[0] if link.cut else 0))
            self._add(replace(link, part=part) for link, part in zip(links, parts, strict=True))

    def link_by_kind(self) -> None:
        """Links a layer's weights as those of another layer are, where both sides number their layers alike."""
        models: dict[tuple[int, str], dict[Weight, list[Link]]] = defaultdict(lambda: defaultdict(list))
        for link in self.links:
            models[link.side, kind_of(link.whole.place)][link.whole].append(link)
        free = [{weight.place: weight for weight in self.free(side, leading=True)} for side in (0, 1)]
        for side in (0, 1):
            for whole in (each for each in free[side].values() if each not in self._linked):
                numbers = numbers_in(whole.place)
                for link in next(iter(models[side, kind_of(whole.place)].values()), []):
                    own = numbers_in(link.part.place)
                    part = free[1 - side].get(numbered(link.part.place, (*numbers, *own[len(numbers) :])))
                    is_alike = part and (part.shape, whole.shape) == (link.part.shape, link.whole.shape)
                    if (
                        part
                        and is_alike
                        and part not in self._linked
                        and own[: len(numbers)] == numbers_in(link.whole.place)
                    ):
                        self._add([replace(link, part=part, whole=whole, basis=Basis.ORDER)])

    def link_constants(self) -> None:
        """Those that hold one number, as new norms do, pair with their like in the same layer."""
        groups: dict[Hashable, tuple[list[Weight], list[Weight]]] = defaultdict(lambda: ([], []))
        for side in (0, 1):
            for weight in (each for each in self.free(side) if is_constant(each.content)):
                groups[numbers_in(weight.place), weight.shape, weight.content.summary.min][side].append(weight)
        self._add(Link(a, b, 1, Basis.ORDER) for group in groups.values() for a, b in zip(*group, strict=False))

    # By order

    def fill_wholes(self) -> None:
        """Unused rows of a fused weight belong to a neighbour of its parts: a wrong one, or an expert that was idle."""
        wholes: dict[Weight, list[Link]] = defaultdict(list)
        for link in self.links:
            wholes[link.whole] += [link] if link.cut and link.whole.is_matrix else []
        free = [self.free(side, leading=True) for side in (0, 1)]
        for whole, links in wholes.items():
            cuts = [link.cut for link in links if link.cut]
            unused = unused_rows(cuts) if cuts else np.arange(0)
            if not len(unused):
                continue
            first, *others = (_owner(link.part).split(".")[:-1] for link in links)
            scope = first[: min((Prefix.similarity(first, other) for other in others), default=len(first))]
            for part in free[1 - links[0].side]:
                count, rest = divmod(part.content.size, cuts[0].width)
                fits = part.shape in [link.part.shape for link in links] or (count == len(unused) and not rest)
                is_near = part.place.split(".")[: len(scope)] == scope
                has_width = row_width(part.shape, cuts[0].transposes_part) == cuts[0].width
                if fits and is_near and has_width and count <= len(unused) and part not in self._linked:
                    found = (cut.rows for _, _, cut in self._rows.cuts([part.content], [whole.content]))
                    rows = next((each for each in found if len(each) == count and np.isin(each, unused).all()), None)
                    cut = replace(cuts[0], part=part.shape, rows=unused[:count] if rows is None else rows)
                    self._add([Link(part, whole, links[0].side, Basis.ORDER, cut)])
                    unused = np.setdiff1d(unused, cut.rows)

    def link_by_order(self) -> None:
        """Links what has the same size and the same place among the linked weights."""
        kinds: dict[tuple[str, str], bool] = {}  # whether the linked weights of two kinds all have the same numbers
        for link in self.links:
            a, b = link.of(0).place, link.of(1).place
            kinds[kind_of(a), kind_of(b)] = kinds.get((kind_of(a), kind_of(b)), True) and numbers_in(a) == numbers_in(b)
        for together in (True, False):
            mine, theirs = (self._units(side, together) for side in (0, 1))
            for (_, first), (_, second), _ in align(mine, theirs, [lambda unit: unit[0]]):
                for link in self._within(first, second):
                    a, b = link.of(0).place, link.of(1).place
                    # Two experts that each ran on one side only are not each other's.
                    if numbers_in(a) == numbers_in(b) or not kinds.get((kind_of(a), kind_of(b))):
                        self._add([link])

    def _units(self, side: int, together: bool) -> list[tuple[Hashable, list[Weight]]]:
        """The leading weights in order: a mark for each linked one, and the free ones with their size."""
        marks = {link.of(side): link.whole for link in self.links}
        units: list[tuple[Hashable, list[Weight]]] = []
        groups: dict[Hashable, list[Weight]] = {}
        for weight in (each for each in self._sides[side] if each in self._leading):
            is_fusable = together and weight.is_matrix and weight.given is not None and weight not in marks
            key = marks.get(weight) or ((weight.given, weight.module.rpartition(".")[0]) if is_fusable else weight)
            if key not in groups:
                units.append((marks.get(weight), groups.setdefault(key, [])))
            groups[key] += [weight] * (weight not in marks)
        return [(mark or (group[0].is_matrix, sum(w.content.size for w in group)), group) for mark, group in units]

    def _within(self, first: list[Weight], second: list[Weight]) -> list[Link]:
        """The links between two groups of one size, in which one weight may stand for several."""
        namesakes = {weight.place.split(".")[-2:][0]: weight for weight in second}
        ordered = [namesakes.get(weight.place.split(".")[-2:][0]) for weight in first]
        if set(ordered) == set(second) and len(first) == len(second):
            second = list(filter(None, ordered))
        ends = [list(itertools.accumulate(w.content.size for w in side)) for side in (first, second)]
        links, starts = [], [0, 0]
        for end in sorted({*ends[0]} & {*ends[1]}):
            stops = [each.index(end) + 1 for each in ends]
            a, b = first[starts[0] : stops[0]], second[starts[1] : stops[1]]
            starts = stops
            if len(a) == len(b) == 1:
                links += self._between(a[0], b[0], Basis.ORDER)
            elif 1 in (len(a), len(b)):
                links += _stacked(b, a[0], 0, Basis.ORDER) if len(a) == 1 else _stacked(a, b[0], 1, Basis.ORDER)
        return links

    # Vectors

    def link_vectors(self) -> None:
        """A bias follows its matrix. What is left, such as the weight of a fused norm, is found by content."""
        cut_up = set[Weight]()
        for link in [each for each in self.links if each.part in self._leading]:
            parts, wholes = (
                [w for w in self._siblings[side, _owner(weight)] if w not in self._leading]
                for side, weight in ((1 - link.side, link.part), (link.side, link.whole))
            )
            parts.sort(key=lambda part: all(part.path != whole.path for whole in wholes))
            for part in (each for each in parts if each not in self._linked):
                open_ = [whole for whole in wholes if whole not in self._linked or whole in cut_up]
                open_.sort(key=lambda w: (w.path != part.path, -Prefix.similarity(w.path, link.whole.path)))
                if (found := next(filter(None, (_following(link, part, whole) for whole in open_)), None)) is not None:
                    self._add([found])
                    cut_up |= {found.whole} if found.cut else set()
        mine, theirs = ([w for w in self.free(side) if w.is_seen and not w.is_matrix] for side in (0, 1))
        self._add(
            Link(mine[a], theirs[b], 1, Basis.CONTENT) for a, b in equal_pairs(_contents(mine), _contents(theirs))
        )


def _following(link: Link, part: Weight, whole: Weight) -> Link | None:
    cut, is_alike = link.cut, part.content.size == whole.content.size
    has_rows = cut is not None and (whole.content.size, part.content.size) == (cut.all_rows, len(cut.rows))
    if cut and has_rows and not (is_alike and (cut.is_range or are_equal(part.content, whole.content))):
        return Link(part, whole, link.side, link.basis, Cut(whole.shape, part.shape, cut.rows))
    return Link(part, whole, link.side, link.basis) if is_alike and (cut is None or cut.is_all) else None


def _stacked(parts: Sequence[Weight], whole: Weight, side: int, basis: Basis) -> list[Link]:
    """The links of parts that fill the whole in this order, if their shapes allow that."""
    for transposes in ((False, False), (True, True), (True, False), (False, True)):
        width = row_width(whole.shape, transposes[0])
        has_width = width and all(row_width(part.shape, transposes[1]) == width for part in parts)
        if has_width and sum(part.content.size for part in parts) == whole.content.size:
            ends = itertools.accumulate((part.content.size // width for part in parts), initial=0)
            return [
                Link(part, whole, side, basis, Cut(whole.shape, part.shape, np.arange(*span), *transposes))
                for part, span in zip(parts, itertools.pairwise(ends), strict=True)
            ]
    return []


def _without_overlaps(links: list[Link]) -> list[Link]:
    """Of parts that are copies of each other, the first keeps its place. All parts of a whole must have one width."""
    used: dict[Weight, tuple[Hashable, set[int]]] = {}
    kept = []
    for link in links:
        form = link.cut and (link.cut.width, link.cut.transposes_whole)
        rows = set(link.cut.rows.tolist()) if link.cut else {0}
        first_form, taken = used.setdefault(link.whole, (form, set()))
        if form == first_form and taken.isdisjoint(rows):
            taken |= rows
            kept.append(link)
    return kept


def _is_plain(cut: Cut) -> bool:
    return cut.whole == cut.part and cut.is_range and cut.transposes_whole == cut.transposes_part


def _is_alike(a: Weight, b: Weight) -> bool:
    """Whether they have one shape, or one is a convolution's and the other that of the same linear map."""
    mine, theirs = ([size for size in each.shape if size != 1] for each in (a, b))
    return mine == theirs or (a.content.size == b.content.size and mine[:1] == theirs[:1])


def _owner(weight: Weight) -> str:
    return weight.place.rpartition(".")[0]


def _contents(weights: Iterable[Weight]) -> list[Content]:
    return [weight.content for weight in weights]
