"""Finds weights by their content: equal tensors by their summaries, and a matrix inside another by its rows.

Both allow for one rounding to bfloat16, so that the two runs may have any dtypes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.errors import DumpError
from npu_probe.layouts.derived import numbers
from npu_probe.layouts.ports.cuts import Cut, as_rows, row_width
from npu_probe.numerics.dtypes import ROUNDOFF
from npu_probe.storage.records import Content
from npu_probe.summary.model import sketch_distance, sketch_vector

TOLERANCE = 2 * ROUNDOFF["bfloat16"]
_UNDERFLOW = 2.0**-24  # of float16
_SIGNS, _HEAD = 64, 8  # a row is looked up by the signs of its first elements, and recognised by the very first
_PROBES = 9  # rows of a part that are looked up, to find its whole
_ORIENTATIONS = ((False, False), (True, False), (False, True), (True, True))  # whether whole and part are transposed


def are_equal(a: Content, b: Content) -> bool:
    """Whether they hold the same elements in the same order, but for rounding."""
    if a.size != b.size:
        return False
    distance = sketch_distance(a.summary, b.summary)
    return distance is not None and distance <= TOLERANCE * (a.summary.norm or 0.0)


def have_equal_statistics(whole: Content, parts: Sequence[Content]) -> bool:
    """Whether the parts may hold the whole's elements in some order, as far as their summaries show."""
    mine, theirs = whole.summary, [part.summary for part in parts]
    low, high = min(each.min or 0 for each in theirs), max(each.max or 0 for each in theirs)
    norm, total = math.hypot(*(each.norm or 0 for each in theirs)), sum((p.summary.mean or 0) * p.size for p in parts)
    pairs = ((mine.min, low, low), (mine.max, high, high), (mine.norm, norm, norm))
    is_close = all(abs((a or 0) - b) <= TOLERANCE * abs(size) for a, b, size in pairs)
    return is_close and abs((mine.mean or 0) * whole.size - total) <= TOLERANCE * (2 * norm + abs(total))


def is_constant(content: Content) -> bool:
    """Such weights, as those of a new norm, could be any module's."""
    return content.summary.min == content.summary.max


def equal_pairs(mine: Sequence[Content], theirs: Sequence[Content]) -> Iterator[tuple[int, int]]:
    """The indices of equal tensors. Copies, as of tied or cloned weights, pair in order if both sides have as many."""
    by_size: dict[int, list[tuple[NDArray[np.float64], int]]] = defaultdict(list)
    for index, content in enumerate(theirs):
        if not is_constant(content) and (sketch := sketch_vector(content.summary)) is not None:
            by_size[content.size].append((sketch, index))
    tables = {size: _Sketches(found) for size, found in by_size.items()}
    copies: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, content in enumerate(mine):
        if content.size in tables and not is_constant(content):
            copies[tables[content.size].near(content)].append(index)
    for others, indices in copies.items():
        if len(others) == len(indices):
            yield from zip(indices, others, strict=True)


class _Sketches:
    """Sorted by the sum that varies most among them, so that a search reads only a few."""

    def __init__(self, found: list[tuple[NDArray[np.float64], int]]) -> None:
        sketches = np.array([sketch for sketch, _ in found])
        self._column = int(np.nan_to_num(sketches).std(0).argmax())
        order = sketches[:, self._column].argsort()
        self._sketches, self._indices = sketches[order], np.array([index for _, index in found])[order]
        self._keys = self._sketches[:, self._column].copy()

    def near(self, content: Content) -> tuple[int, ...]:
        if (sketch := sketch_vector(content.summary)) is None:
            return ()
        reach = TOLERANCE * (content.summary.norm or 0.0)
        key = sketch[self._column]
        window = slice(self._keys.searchsorted(key - reach), self._keys.searchsorted(key + reach, "right"))
        is_near = np.linalg.norm(self._sketches[window] - sketch, axis=1) <= reach
        return tuple(sorted(self._indices[window][is_near].tolist()))


class _Marks(NamedTuple):
    """What tells the rows of a matrix apart."""

    signs: NDArray[np.uint64]
    heads: NDArray[np.float32]


class _Index:
    """The rows of several matrices of one width."""

    def __init__(self, matrices: dict[int, _Marks]) -> None:
        signs = np.concatenate([marks.signs for marks in matrices.values()])
        order = signs.argsort(kind="stable")
        self._signs = signs[order]
        self._heads = np.concatenate([marks.heads for marks in matrices.values()])[order]
        self._owners = np.concatenate([np.full(len(marks.signs), n) for n, marks in matrices.items()])[order]
        self._rows = np.concatenate([np.arange(len(marks.signs)) for marks in matrices.values()])[order]

    def places(self, marks: _Marks, row: int) -> list[tuple[int, int]]:
        """The matrices that hold this row, each with its number there."""
        signs = marks.signs[row]
        window = slice(self._signs.searchsorted(signs), self._signs.searchsorted(signs, "right"))
        is_same = _are_close(self._heads[window], marks.heads[row])
        return list(zip(self._owners[window][is_same].tolist(), self._rows[window][is_same].tolist(), strict=True))


def _are_close(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        close: NDArray[np.bool_] = (np.abs(a - b) <= TOLERANCE * np.abs(b) + _UNDERFLOW).all(-1)
    return close


class RowSearch:
    """Finds saved matrices inside others. Each is read once, and 40 bytes are kept of each row and column."""

    def __init__(self) -> None:
        self._marks: dict[Content, dict[bool, _Marks]] = {}

    def cuts(self, parts: Sequence[Content], wholes: Sequence[Content]) -> Iterator[tuple[int, int, Cut]]:
        """The indices of each part and of the whole that holds it, and where. Copies pair in order."""
        if not (parts and wholes):
            return
        indexes = self._indexes(wholes)
        copies: dict[tuple[object, ...], list[int]] = defaultdict(list)
        holders: dict[int, tuple[list[int], tuple[bool, bool]]] = {}
        for number, part in enumerate(parts):
            for orientation in _ORIENTATIONS:
                index = indexes.get((row_width(part.line.shape, orientation[1]), orientation[0]))
                marks = self._of(part).get(orientation[1])
                if index and marks and (found := [n for n in _holders(index, marks) if wholes[n].size >= part.size]):
                    holders[number] = found, orientation
                    copies[(*found, marks.signs.tobytes())].append(number)
                    break
        for numbers_ in copies.values():
            found, orientation = holders[numbers_[0]]
            for number, whole in zip(numbers_, found, strict=False) if len(found) == len(numbers_) else ():
                if (cut := self._cut(parts[number], wholes[whole], *orientation)) is not None:
                    yield number, whole, cut

    def _indexes(self, wholes: Sequence[Content]) -> dict[tuple[int, bool], _Index]:
        tables: dict[tuple[int, bool], dict[int, _Marks]] = defaultdict(dict)
        for number, whole in enumerate(wholes):
            for transposed, marks in self._of(whole).items():
                tables[row_width(whole.line.shape, transposed), transposed][number] = marks
        return {key: _Index(matrices) for key, matrices in tables.items()}

    def _cut(self, part: Content, whole: Content, transposes_whole: bool, transposes_part: bool) -> Cut | None:
        """One range if most rows are in their place, as in a partly wrong weight. Else each row must be found."""
        mine, theirs = self._of(part)[transposes_part], self._of(whole)[transposes_whole]
        index, count = _Index({0: theirs}), len(mine.signs)
        starts = {place - row for row in _probes(mine) for _, place in index.places(mine, row)}
        shares = {
            start: _are_close(theirs.heads[start : start + count], mine.heads).mean()
            for start in sorted(starts)
            if 0 <= start <= len(theirs.signs) - count
        }
        best = max(shares, key=shares.__getitem__, default=0)
        rows = np.arange(best, best + count)
        if shares.get(best, 0) < 1:
            taken: dict[int, None] = {}
            for row in range(count):
                if (place := next((n for _, n in index.places(mine, row) if n not in taken), None)) is None:
                    break
                taken[place] = None
            if len(taken) == count:
                rows = np.array(list(taken))
            elif shares.get(best, 0) < 0.5:
                return None
        return Cut(whole.line.shape, part.line.shape, rows, transposes_whole, transposes_part)

    def _of(self, content: Content) -> dict[bool, _Marks]:
        """By whether it is transposed. Empty unless it is a saved real matrix."""
        if content not in self._marks:
            self._marks[content] = found = dict[bool, _Marks]()
            shape = content.line.shape
            if not (content.saved and len(shape) > 1 and "float" in content.line.dtype and content.summary.norm):
                return found
            try:
                array = numbers(content)
            except DumpError:  # the comparison reports that
                return found
            for transposed in (False, True):
                if width := row_width(shape, transposed):
                    first = as_rows(array, width, transposed)[..., :_SIGNS].reshape(-1, min(width, _SIGNS))
                    signs = np.zeros((len(first), _SIGNS), bool)
                    signs[:, :width] = first < -_UNDERFLOW
                    found[transposed] = _Marks(np.packbits(signs).view(np.uint64), first[:, :_HEAD].astype(np.float32))
        return self._marks[content]


def _probes(marks: _Marks) -> list[int]:
    """Rows from all over a matrix, but for those of zeros."""
    rows = np.flatnonzero(marks.heads.any(1))
    return sorted({int(rows[n * (len(rows) - 1) // (_PROBES - 1)]) for n in range(_PROBES)}) if len(rows) else []


def _holders(index: _Index, marks: _Marks) -> list[int]:
    """The matrices that hold most of the probed rows."""
    probes, counts = _probes(marks), defaultdict[int, int](int)
    for row in probes:
        for owner in {owner for owner, _ in index.places(marks, row)}:
            counts[owner] += 1
    return sorted(owner for owner, count in counts.items() if 2 * count > len(probes))
