"""Which inputs and results of two modules are the same quantity, where their signatures differ.

The choice is made once for all layers, from their first calls, so a fault in one layer cannot find itself a better
partner. Where nothing agrees the first values pair, and then differ.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu_probe.analysis.align.ported.taken import Taken
from npu_probe.analysis.distance import Distance, Distances
from npu_probe.analysis.thresholds import LEAST_CEILING
from npu_probe.layouts.ports.cuts import Cut, Cutter, channel_axis
from npu_probe.layouts.ports.forms import Forms, is_flattened
from npu_probe.layouts.ports.tree import activations, own_parameters
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Content, Record, Value

SAMPLES = 3  # calls of each kind that are measured
_PREFERENCE = 4.0  # how much nearer one term must be than the sum, to be taken for the result
_MOST_TERMS = 4


class Form(enum.Enum):
    """What has to be done to a call's values to get the other side's."""

    PLAIN = enum.auto()
    SUM = enum.auto()
    SWAPPED = enum.auto()  # batch and sequence
    CUT = enum.auto()  # the channels of one part of a fused weight


class Term(NamedTuple):
    """One side of an edge."""

    paths: tuple[str, ...]
    form: Form = Form.PLAIN
    is_handed_on: bool = False  # an input stands for a result, as that of a plain norm does for a fused one's residual


@dataclass(eq=False)
class Edge:
    """A value of the target's calls of one kind, and the reference's that stands for it."""

    terms: tuple[Term, Term]
    is_result: bool
    agrees: bool  # in one of the calls that were measured
    is_convention: bool = False  # it does not, and the runs come together again behind it

    @property
    def path(self) -> str:
        """The target's, unless it has no such result."""
        return "handed on" if self.terms[0].is_handed_on else self.terms[0].paths[0]


@dataclass(eq=False)
class Calls:
    """Two forward calls that belong together. With a `cut`, the module on the side `whole` computes more channels."""

    records: tuple[Record, Record]
    cut: Cut | None = None
    whole: int = 1
    inputs: Sequence[Edge] = ()
    results: Sequence[Edge] = ()

    @property
    def is_root(self) -> bool:
        return self.records[0].parent is None and self.records[1].parent is None

    def sources(self, edge: Edge, side: int) -> list[Value | None]:
        record, term = self.records[side], edge.terms[side]
        values = record.outputs if edge.is_result and not term.is_handed_on else record.inputs
        return [value_at(values, path) for path in term.paths]

    def values(self, side: int, are_results: bool) -> list[Value]:
        record = self.records[side]
        return activations(record.outputs if are_results else record.inputs, are_results)


class Edges:
    """Chooses edges, and makes their values."""

    def __init__(self, cutter: Cutter, taken: Taken) -> None:
        self.taken = taken
        self.forms, self._cutter, self._distances = Forms(), cutter, Distances()

    def choose(self, samples: Sequence[Calls], are_results: bool) -> list[Edge]:
        """For calls with one signature. Their inputs come first."""
        candidates = list(self._candidates(samples[0], are_results))
        errors = {edge: min(self.error(calls, edge) for calls in samples) for edge in candidates}
        weights = {edge: _PREFERENCE ** (Form.SUM not in _forms(edge)) for edge in candidates}
        chosen: list[Edge] = []
        for edge in sorted(candidates, key=lambda edge: errors[edge] * weights[edge]):
            if errors[edge] < LEAST_CEILING and _is_free(edge, chosen):
                edge.agrees = True
                chosen.append(edge)
        for edge in _expected(samples[0], candidates, are_results):
            chosen += [edge] * _is_free(edge, chosen)
        return chosen + _handed_on(samples[0], chosen) if are_results else chosen

    def error(self, calls: Calls, edge: Edge) -> float:
        found = self.contents(calls, edge)
        return self.apart(*found) if found else math.inf

    def apart(self, mine: Content, theirs: Content) -> float:
        return self.distance(mine, theirs).symmetric

    def distance(self, mine: Content, theirs: Content) -> Distance:
        return self._distances.between(mine, theirs) or Distance(math.inf)

    def contents(self, calls: Calls, edge: Edge) -> tuple[Content, Content] | None:
        """The edge's values in the target's shape. None if these calls lack one."""
        found = [[value.content for value in calls.sources(edge, side) if value] for side in (0, 1)]
        is_whole = all(len(each) == len(term.paths) for each, term in zip(found, edge.terms, strict=True))
        return self.alike(calls, edge, found[0], found[1]) if is_whole else None

    def alike(self, calls: Calls, edge: Edge, mine: list[Content], theirs: list[Content]) -> tuple[Content, Content]:
        """These values, or their gradients, in one form and shape."""
        a, b = (
            self._formed(own, term.form, other[0], calls.cut)
            for own, other, term in ((mine, theirs, edge.terms[0]), (theirs, mine, edge.terms[1]))
        )
        is_rigid = calls.is_root and edge.is_result and not is_flattened(a.line.shape, b.line.shape)
        return a, b if is_rigid or a.size != b.size else self.forms.reshaped(b, a.line.shape)

    def _formed(self, contents: list[Content], form: Form, near: Content, cut: Cut | None) -> Content:
        first = contents[0]
        if form is Form.SUM and all(each.size == near.size for each in contents):
            return self.forms.summed(contents, near)
        if form is Form.SWAPPED and len(first.line.shape) > 2:
            return self.forms.swapped(first)
        if form is Form.CUT and cut is not None and channel_axis(first, cut) is not None:
            return self._cutter.of_result(first, cut) if first.saved else self.forms.unknown(first, near.line.shape)
        return first

    def _candidates(self, calls: Calls, are_results: bool) -> Iterator[Edge]:
        """The likelier come first. Results pair only by name or place, or two that were swapped would pass."""
        sides = calls.values(0, are_results), calls.values(1, are_results)

        def edge(side: int, term: Term, other: Value) -> Edge:
            terms = (term, Term((other.path,)))
            return Edge((terms[side], terms[1 - side]), are_results, False)

        for side in (0, 1):
            if not (are_results and own_parameters(calls.records[side])):
                for a, b, other in _sums(sides[side], sides[1 - side]):
                    yield edge(side, Term((a.path, b.path), Form.SUM), other)
        pairs = sorted(itertools.product(*map(enumerate, sides)), key=lambda pair: pair[0][1].path != pair[1][1].path)
        # A model must give its results in the order of what it was given.
        may_swap = not (calls.is_root and are_results) or any(Form.SWAPPED in _forms(each) for each in calls.inputs)
        names = [{value.path for value in side} for side in sides]
        for (i, a), (j, b) in pairs:
            has_namesake = a.path in names[1] or b.path in names[0]
            is_bound = (are_results and len(sides[0]) == len(sides[1])) or calls.is_root
            is_in_place = a.path == b.path if has_namesake else i == j or not are_results
            if is_discrete(a.dtype) != is_discrete(b.dtype) or (is_bound and not is_in_place):
                continue
            whole, part = (a, b)[calls.whole], (a, b)[1 - calls.whole]
            if are_results and calls.cut and channel_axis(whole.content, calls.cut) is not None:
                yield edge(calls.whole, Term((whole.path,), Form.CUT), part)
            if a.content.size == b.content.size:
                side = int(len(b.shape) > 2)
                turned, other = (a, b)[side], (a, b)[1 - side]
                options = [edge(0, Term((a.path,)), b)]
                if may_swap and _may_be_swapped(turned.shape, other.shape):
                    is_sure = len(a.shape) == len(b.shape) and a.shape != b.shape
                    options.insert(not is_sure, edge(side, Term((turned.path,), Form.SWAPPED), other))
                yield from options


def _may_be_swapped(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    if len(shape) < 3 or 1 in shape[:2]:
        return False
    return other == (shape[1], shape[0], *shape[2:]) or is_flattened(shape, other)


def _sums(mine: list[Value], theirs: list[Value]) -> Iterator[tuple[Value, Value, Value]]:
    """Two real values of one shape, where the other side has just one of that size."""
    real = [[value for value in side if not is_discrete(value.dtype)][:_MOST_TERMS] for side in (mine, theirs)]
    for a, b in itertools.combinations(real[0], 2):
        others = [value for value in real[1] if value.content.size == a.content.size]
        if a.shape == b.shape and len(others) == 1:
            yield a, b, others[0]


def _expected(calls: Calls, candidates: list[Edge], are_results: bool) -> Iterator[Edge]:
    """The edges that hold whether they agree or not: between the first values, and between those of one name."""
    sides = calls.values(0, are_results), calls.values(1, are_results)
    first = [side[0].path for side in sides if side]
    for edge in candidates:
        if [term.paths[0] for term in edge.terms] == first:
            yield edge
    if len(first) == 2 and is_discrete(sides[0][0].dtype) == is_discrete(sides[1][0].dtype):
        yield Edge((Term((first[0],)), Term((first[1],))), are_results, False)
    for edge in candidates:
        if edge.terms[0].paths == edge.terms[1].paths or (are_results and len(sides[0]) == len(sides[1])):
            yield edge


def _handed_on(calls: Calls, chosen: list[Edge]) -> list[Edge]:
    """A module that is given two terms may also return their sum, which the other side's was given."""
    for given in calls.inputs:
        for side in (0, 1):
            first = value_at(calls.records[side].inputs, given.terms[side].paths[0])
            used = {path for edge in chosen for path in edge.terms[side].paths}
            for result in calls.values(side, True) if given.terms[side].form is Form.SUM and first else ():
                if first and result.path not in used and result.shape == first.shape:
                    terms = Term((result.path,)), given.terms[1 - side]._replace(is_handed_on=True)
                    return [Edge((terms[side], terms[1 - side]), True, True)]
    return []


def _forms(edge: Edge) -> list[Form]:
    return [term.form for term in edge.terms]


def _is_free(edge: Edge, chosen: list[Edge]) -> bool:
    return all(
        set(a.paths).isdisjoint(b.paths) for other in chosen for a, b in zip(edge.terms, other.terms, strict=True)
    )


def value_at(values: Sequence[Value], path: str) -> Value | None:
    """The activation or gradient with this path."""
    return next((v for v in values if v.path == path and v.role in ("activation", "gradient")), None)
