"""Joins the tokens of a run's calls into sequences, and finds each sequence in another run.

Only ids and positions decide, and never an activation, so a wrong value cannot find a partner that suits it better.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import Indel

from npu_probe.layouts.tokens.batches import Batch, Span

_FIRST_POSITIONS = 2  # some models count from 1 or 2
_MOST_SOUGHT = 64  # sequences that are held against all others; any further ones have no partner
_RELATED = 0.5  # the share of their tokens that two versions of one prompt have in common


@dataclass(eq=False)
class Sequence:
    """The tokens of one text, and where a run has each."""

    number: int
    ids: list[int] = field(default_factory=list)
    slots: list[tuple[int, int]] = field(default_factory=list)  # the call, and the place among its ids
    positions: list[int] = field(default_factory=list)  # as the model was told
    prompt: int = 0  # how many tokens came before those that were fed one by one
    node: "Node | None" = None  # how far it has come in the other run's sequences
    before: "Sequence | None" = None  # the same text less its last token, in a loop that keeps no cache

    @property
    def is_decoded(self) -> bool:
        return self.prompt < len(self.ids)


class Node:
    """A prefix in the tree of a run's sequences, with those that pass through it."""

    __slots__ = ("children", "ending", "through")

    def __init__(self, through: Sequence | None = None) -> None:
        self.children: dict[int, Node] = {}
        self.through = through  # the first of them
        self.ending: list[Sequence] = []

    def path(self, ids: Iterable[int]) -> list["Node"]:
        """The nodes that these further tokens lead through, as far as there are any."""
        nodes, node = [], self
        for id in ids:
            if id not in node.children:
                break
            nodes.append(node := node.children[id])
        return nodes


def tree_of(sequences: Iterable[Sequence]) -> Node:
    root = Node()
    for sequence in sequences:
        node = root
        for id in sequence.ids:
            if id not in node.children:
                node.children[id] = Node(sequence)
            node = node.children[id]
        node.ending.append(sequence)
    return root


class Layout:
    """The sequences of one run, as its calls come. Where a token could continue several, the `guide` tells which."""

    def __init__(self, batches: Iterable[Batch] = (), guide: Node | None = None) -> None:
        self.batches: list[Batch] = []
        self.sequences: list[Sequence] = []
        self.lost = 0  # tokens that continue a sequence whose beginning was not recorded
        self._guide = guide
        self._by_next: dict[int, dict[Sequence, None]] = defaultdict(dict)  # by the position that would come next
        self._rows: dict[int, Sequence] = {}  # of the last call, where it had one in each
        for batch in batches:
            self.add(batch)

    def add(self, batch: Batch) -> list[tuple[Span, Sequence]]:
        """Returns the call's spans, each with the sequence that it is now the end of."""
        spans = list(batch.spans())
        if len(batch.ids) == 1 and batch.positions is not None and not batch.starts.size:
            whole, spans = spans, [part for span in spans for part in self._parts(span)]
            batch = batch.cut_at(spans) if len(spans) > len(whole) else batch
        is_grid = len({span.row for span in spans}) == len(spans)
        rows = self._rows if is_grid and self.batches and len(self.batches[-1].ids) == len(batch.ids) else {}
        owners = {} if rows and len(batch.ids) > 1 else self._by_position(spans)
        placed = []
        for number, span in enumerate(spans):
            owner = owners.get(number) or self._owner(span, rows.get(span.row), batch)
            if owner is None:
                self.lost += len(span.ids)
            else:
                if not owner.ids and (above := rows.get(span.row)) and above.ids == span.ids[:-1]:
                    owner.before = above
                self._extend(owner, span, batch)
                placed.append((span, owner))
        self.batches.append(batch)
        self._rows = {span.row: owner for span, owner in placed} if is_grid else {}
        return placed

    def is_filler(self, sequence: Sequence) -> bool:
        """Whether it is one token again and again, as in a warm-up, or padding that no mask has marked as such."""
        batch = self.batches[sequence.slots[0][0]]
        is_alone = batch.ids.shape[1] > 1 and not batch.has_mask
        return len(set(sequence.ids)) == 1 and (len(sequence.ids) > 1 or is_alone)

    def _parts(self, span: Span) -> Iterator[Span]:
        """Two requests can stand side by side with positions that count on, as when they decode at 7 and at 8."""
        while span.position is not None and len(span.ids) > 1:
            waiting = [each for each in self._by_next[span.position] if span.position]
            fitting = [each for each in waiting if _depth(each.node, span)] or waiting
            if fitting:
                length = max(1 if each.is_decoded else _depth(each.node, span) or 1 for each in fitting)
            else:
                length = _depth(self._guide, span)
            if not 0 < length < len(span.ids) or not self._by_next[span.position + length]:
                break
            first, span = span.split(length)
            yield first
        yield span

    def _by_position(self, spans: list[Span]) -> dict[int, Sequence]:
        """An engine mostly keeps its requests in order. They change places only where the guide demands that."""
        waiting: dict[int, list[int]] = defaultdict(list)
        for number, span in enumerate(spans):
            if span.position:
                waiting[span.position].append(number)
        owners: dict[int, Sequence] = {}
        for position, numbers in waiting.items():
            free = sorted(self._by_next[position], key=lambda sequence: (-sequence.slots[-1][0], sequence.slots[-1][1]))
            own = {n: each for n, each in zip(numbers, free, strict=False) if _depth(each.node, spans[n])}
            taken, by_next_id = set(own.values()), defaultdict[int | None, list[Sequence]](list)
            for sequence in reversed(free):
                for id in (None, *(sequence.node.children if sequence.node else ())):
                    by_next_id[id].append(sequence)
            for needs_guide, number in itertools.product((True, False), numbers):
                fitting = by_next_id[spans[number].ids[0] if needs_guide else None]
                while fitting and number not in own:
                    if (sequence := fitting.pop()) not in taken:
                        own[number] = sequence
                        taken.add(sequence)
            owners |= own
        return owners

    def _owner(self, span: Span, above: Sequence | None, batch: Batch) -> Sequence | None:
        """`above` had this row in the last call. It goes on even at a wrong position, which is the judge's to find."""
        column = int(span.places[0]) % batch.ids.shape[1]
        may_begin = not batch.cached and (span.position or 0) <= column * batch.has_mask + _FIRST_POSITIONS
        if above is not None:
            is_next = span.position == above.positions[-1] + 1 or (span.position is None and batch.ids.shape[1] == 1)
            if is_next or _depth(above.node, span) > _depth(self._guide, span):
                return above
        if may_begin:
            self.sequences.append(Sequence(len(self.sequences), node=self._guide))
            return self.sequences[-1]
        return self._fork(span) or above

    def _fork(self, span: Span) -> Sequence | None:
        """For a request that takes its first tokens from the cache of another."""
        length = span.position or 0
        for other in self.sequences if self._guide is not None and length else ():
            path = self._guide.path(other.ids[:length]) if self._guide and len(other.ids) >= length else []
            if len(path) == length and _depth(path[-1], span):
                shared = other.ids[:length], other.slots[:length], other.positions[:length]
                self.sequences.append(Sequence(len(self.sequences), *shared, length, path[-1]))
                return self.sequences[-1]
        return None

    def _extend(self, sequence: Sequence, span: Span, batch: Batch) -> None:
        count, following = len(span.ids), sequence.positions[-1] + 1 if sequence.ids else 0
        self._by_next[following].pop(sequence, None)
        if count > 1 or not sequence.ids:
            sequence.prompt = len(sequence.ids) + count
        sequence.ids += span.ids
        sequence.slots += [(len(self.batches), place) for place in span.places.tolist()]
        told = None if batch.positions is None else batch.positions.flat[span.places].tolist()
        sequence.positions += told or range(following, following + count)
        path = sequence.node.path(span.ids) if sequence.node else []
        sequence.node = path[-1] if len(path) == count else None
        self._by_next[sequence.positions[-1] + 1][sequence] = None


def _depth(node: Node | None, span: Span) -> int:
    """How many of the span's tokens the other run has after this prefix."""
    return len(node.path(span.ids)) if node else 0


def layouts_of(target: list[Batch], reference: list[Batch]) -> tuple[Layout, Layout]:
    """Each is guided by the other. One with a row for each sequence hardly needs a guide, so it is read first."""
    if max(len(batch.ids) for batch in target) > max(len(batch.ids) for batch in reference):
        theirs, mine = layouts_of(reference, target)
        return mine, theirs
    mine = Layout(target, tree_of(Layout(reference, tree_of(Layout(target).sequences)).sequences))
    return mine, Layout(reference, tree_of(mine.sequences))


class Match(NamedTuple):
    """A sequence of each run, which begin with `length` equal tokens."""

    target: Sequence
    reference: Sequence
    length: int

    def of(self, side: int) -> Sequence:
        return self.reference if side else self.target

    @property
    def has_parted(self) -> bool:
        """Whether both go on from there, with other tokens."""
        return self.length < min(len(self.target.ids), len(self.reference.ids))


def match_sequences(target: Layout, reference: Layout) -> list[Match]:
    """Those that are equal, or of which one begins the other; then, of the rest, those that are most alike."""
    sides = [_without_fillers(target, reference), _without_fillers(reference, target)]
    for sequences in sides:
        numbers = itertools.count()
        for sequence in sequences:
            sequence.number = sequence.before.number if sequence.before else next(numbers)
    matches = [Match(*each) for each in _partners(sides[0], sides[1])]
    taken = {match.reference for match in matches}
    matches += [Match(b, a, n) for a, b, n in _partners([s for s in sides[1] if s not in taken], sides[0])]
    taken = {each for match in matches for each in match[:2]}
    mine, theirs = ([each for each in own if each not in taken] for own in sides)
    matches += _most_alike(mine, theirs, needs_likeness=bool(taken))
    return sorted(matches, key=lambda match: match.target.number)


def _without_fillers(layout: Layout, other: Layout) -> list[Sequence]:
    """But for those that the other run has too."""
    theirs = {tuple(each.ids) for each in other.sequences if len(set(each.ids)) == 1}
    return [each for each in layout.sequences if not layout.is_filler(each) or tuple(each.ids) in theirs]


def _partners(sequences: list[Sequence], others: list[Sequence]) -> Iterator[tuple[Sequence, Sequence, int]]:
    """Equal sequences take each other in their order. Else it is one that it begins, or the longest that begins it."""
    tree, used = tree_of(others), defaultdict[Node, int](int)
    for sequence in sequences:
        path = tree.path(sequence.ids)
        node = path[-1] if len(path) == len(sequence.ids) else next((n for n in reversed(path) if n.ending), None)
        if node is not None:
            other = node.ending[used[node] % len(node.ending)] if node.ending else node.through
            assert other is not None
            used[node] += 1
            yield sequence, other, min(len(sequence.ids), len(other.ids))


def _common(a: list[int], b: list[int]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _most_alike(mine: list[Sequence], theirs: list[Sequence], needs_likeness: bool) -> Iterator[Match]:
    """Those that were generated from one prompt, and then those with most tokens in common."""
    tree, left = tree_of(theirs), {other: other.ids for other in theirs}
    unpaired = []
    for sequence in mine:
        path = tree.path(sequence.ids)
        other = path[-1].through if path else None
        if other is not None and other in left and len(path) >= min(sequence.prompt, other.prompt):
            del left[other]
            yield Match(sequence, other, len(path))
        else:
            unpaired.append(sequence)
    for sequence in unpaired[:_MOST_SOUGHT]:
        found = process.extractOne(sequence.ids, left, scorer=Indel.normalized_similarity, processor=None)
        if found and (found[1] > _RELATED or not needs_likeness):
            other = found[2]
            del left[other]
            yield Match(sequence, other, _common(sequence.ids, other.ids))
