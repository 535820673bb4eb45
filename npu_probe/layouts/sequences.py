"""Aligns two sequences, first by their most exact description and then by looser ones."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from rapidfuzz.distance import LCSseq, Levenshtein

T = TypeVar("T")
_MOST_PAIRS = 2**31


def align(
    a: Sequence[T], b: Sequence[T], keys: Sequence[Callable[[T], Hashable]], level: int = 0
) -> Iterator[tuple[T, T, int]]:
    """Pairs in order, each with the index of the key that matched it."""
    if not a or not b or level == len(keys):
        return
    i = j = 0
    for next_i, next_j in _matches([keys[level](item) for item in a], [keys[level](item) for item in b]):
        if next_i > i and next_j > j:
            yield from align(a[i:next_i], b[j:next_j], keys, level + 1)
        yield a[next_i], b[next_j], level
        i, j = next_i + 1, next_j + 1
    yield from align(a[i:], b[j:], keys, level + 1)


def _matches(a: list[Hashable], b: list[Hashable]) -> Iterable[tuple[int, int]]:
    if a == b:
        return zip(range(len(a)), range(len(b)), strict=True)
    numbers: dict[Hashable, int] = {}
    first, second = ([numbers.setdefault(key, len(numbers)) for key in keys] for keys in (a, b))
    # The longest common subsequence takes a bit for each pair. The edit distance is nearly as good, in linear space.
    method = LCSseq if len(a) * len(b) <= _MOST_PAIRS else Levenshtein
    blocks = method.editops(first, second).as_matching_blocks()
    return ((block.a + n, block.b + n) for block in blocks for n in range(block.size))
