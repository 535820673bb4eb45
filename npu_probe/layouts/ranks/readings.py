"""The ways in which the ranks' parts of a value can make a whole of a given shape.

Along each of two axes, the ranks that share a batch and then the parts of the batch, the parts are replicas, slices or
terms of a sum. Slices always go in rank order, so that shards in the wrong order stay a finding.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from npu_probe.layouts.ranks.scattered import Grid, Parts, Use
from npu_probe.layouts.ranks.wholes import ADDABLE, Shape, Whole, added, joined

PLAIN: tuple[Shape, ...] = ((1,),)
# The sizes of fused tensors, each of which is sliced by itself: gate and up; queries, keys and values.
FUSED: tuple[Shape, ...] = ((1, 1), *((queries, 1, 1) for queries in range(1, 17)))


class Reading(NamedTuple):
    """One way to read the parts."""

    copies: list[Whole]  # replicas of the whole, if they differ; else just one
    is_partial: bool = False  # ranks that share a batch hold terms of it, so a reduction has to follow
    is_unreduced: bool = False  # each part of the batch holds a term of it


class Batch(NamedTuple):
    """How a job divides its batch."""

    weight: float  # the share that each part has in the gradient of the whole loss
    is_dealt: bool  # the samples go to the parts in turn


class _Cut(NamedTuple):
    """Which parts along one axis are joined into each copy."""

    dim: int | None = None  # None if each part is whole
    groups: Sequence[Sequence[int]] = ()
    blocks: Shape = (1,)

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        if self.dim is None:
            return shapes[0]
        size = sum(shapes[at][self.dim] for at in self.groups[0])
        return (*shapes[0][: self.dim], size, *shapes[0][self.dim + 1 :])

    def apply(self, wholes: Sequence[Whole]) -> list[Whole]:
        if self.dim is None:
            return list(wholes)
        return [joined([wholes[at] for at in group], self.dim, self.blocks) for group in self.groups]


def readings(parts: Parts, use: Use, shape: Shape, batch: Batch, blocks: Sequence[Shape] = PLAIN) -> list[Reading]:
    """The plainest first."""
    grid, found, weight = parts.grid, [], batch.weight
    can_add = parts.line.dtype in ADDABLE and is_one_dtype(grid)
    may_be_partial = can_add and (use.may_be_partial or parts.is_declared_partial or not shape)
    cuts = list(_fitting_cuts(grid, shape, blocks))
    if all(len({whole.key for whole in row}) == 1 for row in grid):  # equal parts are slices only if they have to be
        cuts = [(inner, outer) for inner, outer in cuts if inner.dim is None] or cuts
    for inner, outer in cuts:
        rows = [inner.apply(row) for row in grid]
        if batch.is_dealt and use.has_batch and outer.dim is not None and parts.batch:
            in_turn = outer._replace(blocks=(1,) * parts.batch)
            outer = in_turn if _applies(in_turn, [row[0].shape for row in rows]) else outer
        distinct: dict[Hashable, tuple[Whole, ...]] = {}
        for column in zip(*rows, strict=True):
            distinct.setdefault(tuple(whole.key for whole in column), column)
        columns = list(distinct.values())
        options = [(columns, False)]
        if may_be_partial and (len(columns) > 1 or (parts.is_declared_partial and len(rows[0]) > 1)):
            terms = rows if parts.is_declared_partial else list(zip(*columns, strict=True))
            is_pending = bool(shape) and not parts.is_declared_partial  # DTensor reduces what it has declared
            for factor in (1.0, 1 / len(terms[0])) if not shape or parts.is_declared_partial else (1.0,):
                options.append(([tuple(added(row, factor) for row in terms)], is_pending))
        for option, is_partial in options:
            ways = zip(*(_over_batch(outer.apply(each), use, weight, outer, can_add) for each in option), strict=False)
            for way in ways:
                copies = {whole.key: whole for wholes, _ in way[::-1] for whole in wholes[::-1]}
                is_summed = way[0][1]
                is_term = is_partial or (is_summed and use is Use.ACTIVATION and bool(shape))
                found.append(Reading(sorted(copies.values(), key=lambda whole: whole.parts[0][0]), is_term, is_summed))
    return found


def _over_batch(
    wholes: list[Whole], use: Use, weight: float, cut: _Cut, can_add: bool
) -> Iterator[tuple[list[Whole], bool]]:
    """The copies that the parts of the batch may make, and whether they were added up."""
    is_uniform = len({whole.key for whole in wholes}) == 1
    if not can_add or cut.dim is not None or len(wholes) == 1:
        is_weighted = can_add and use.is_of_own_loss and weight != 1
        yield [added([whole], weight) for whole in wholes] if is_weighted else wholes, False
    elif not wholes[0].shape and use is not Use.STATE:  # a loss, or its gradient
        yield [added(wholes, 1 / len(wholes))], False
        yield [added(wholes, 1.0)], False
    elif use.is_of_own_loss:
        yield [added(wholes, weight)], True
    else:
        yield wholes, False
        if use.may_be_partial and not is_uniform:
            yield [added(wholes, weight if use is Use.ACCUMULATED else 1.0)], True


def is_one_dtype(grid: Grid) -> bool:
    return len({whole.content.line.dtype for row in grid for whole in row}) == 1


def _fitting_cuts(grid: Grid, shape: Shape, blocks: Sequence[Shape]) -> Iterator[tuple[_Cut, _Cut]]:
    """Pairs of a cut within the rows and one across them."""
    shapes = [[whole.shape for whole in row] for row in grid]
    if len({each for row in shapes for each in row}) == 1 and math.prod(shapes[0][0]) == math.prod(shape):
        yield from [(_Cut(), _Cut())] * (blocks is PLAIN)
        return
    for inner in _cuts(shapes[0], shape, blocks) if is_one_dtype(grid) else ():
        if (inner.dim is not None or blocks is PLAIN) and all(_applies(inner, row) for row in shapes[1:]):
            joined_rows = [inner.shape(row) for row in shapes]
            for outer in _cuts(joined_rows, shape, PLAIN):
                if outer.shape(joined_rows) == shape:
                    yield inner, outer


def _cuts(shapes: Sequence[Shape], whole: Shape, blocks: Sequence[Shape]) -> Iterator[_Cut]:
    """Those that could lead to the whole. Fewer than all parts make a copy if ranks hold the same slice."""
    count, first = len(shapes), shapes[0]
    options = [_Cut()]
    for dim in reversed(range(len(first) if count > 1 and len(first) == len(whole) else 0)):
        options += [_Cut(dim, [range(count)], sizes) for sizes in blocks]
        for members in (
            n for n in range(2, count) if not count % n and first[dim] and not whole[dim] % (n * first[dim])
        ):
            copies = count // members
            options.append(_Cut(dim, [range(n * members, (n + 1) * members) for n in range(copies)]))
            options.append(_Cut(dim, [range(n, count, copies) for n in range(copies)]))
    for cut in options:
        if _applies(cut, shapes) and (cut.dim is None or cut.shape(shapes)[cut.dim] <= whole[cut.dim]):
            yield cut


def _applies(cut: _Cut, shapes: Sequence[Shape]) -> bool:
    dim = cut.dim
    if dim is None or len(cut.groups) > 1:
        return len(set(shapes)) == 1 and (dim is None or dim < len(shapes[0]))
    is_alike = len({(len(each), *each[:dim], *each[dim + 1 :]) for each in shapes}) == 1 and dim < len(shapes[0])
    return is_alike and not any(each[dim] % sum(cut.blocks) for each in shapes)


def possible_shapes(parts: Parts, use: Use) -> dict[Shape, int]:
    """The shapes that the whole could have, the likeliest first, each with how many guesses it takes.

    It is a guess that parts which differ are no slices, or that equal ones are.
    """
    grid, found = parts.grid, dict[Shape, int]()
    count, distinct = len(grid[0]), len({tuple(whole.key for whole in column) for column in zip(*grid, strict=True)})
    rows_differ = len({tuple(whole.key for whole in row) for row in grid}) > 1
    dims = range(len(grid[0][0].shape))
    members = sorted({count, distinct} - {1}) if not count % distinct else [count]
    inners = [_Cut(), *(_Cut(dim, [range(n)] * (count // n)) for dim in reversed(dims) for n in members)]
    by_batch = sorted(dims, key=lambda dim: grid[0][0].shape[dim] != parts.batch)
    outers = [_Cut(), *(_Cut(dim, [range(len(grid))]) for dim in by_batch if len(grid) > 1 and use is not Use.SHARE)]
    shapes = [[whole.shape for whole in row] for row in grid]
    for inner, outer in itertools.product(inners, outers):
        if all(_applies(inner, row) for row in shapes) and _applies(outer, rows := list(map(inner.shape, shapes))):
            is_summed = outer.dim is None and not use.has_batch
            guesses = ((inner.dim is None) == (distinct > 1)) + ((outer.dim is None) == rows_differ and not is_summed)
            found[outer.shape(rows)] = min(guesses, found.get(outer.shape(rows), guesses))
    return found


def shape_alone(parts: Parts, use: Use, other: Shape | None) -> Shape | None:
    """The whole's shape where the `other` run has no such value, or one of another batch. None if it cannot be told."""
    if other is not None and not use.has_batch and any(_fitting_cuts(parts.grid, other, PLAIN)):
        return other
    shapes, width = [], other[-1] if other else None
    for row in parts.grid:
        first = row[0].shape
        if first and width != first[-1] and width == sum(whole.shape[-1] for whole in row if whole.shape):
            shapes.append((*first[:-1], width))
        elif len({whole.key for whole in row}) == 1:
            shapes.append(first)
        else:
            return None
    first, is_uniform = shapes[0], len({row[0].key for row in parts.grid}) == 1
    if len(shapes) == 1 or not (use.has_batch and first) or (is_uniform and first[0] != parts.batch):
        return first
    dim = first.index(parts.batch) if parts.batch in first[:2] else 0
    cut = _Cut(dim, [range(len(shapes))])
    return cut.shape(shapes) if _applies(cut, shapes) else None
