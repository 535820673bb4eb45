"""Aligns two sequences, first by their most exact description and then by looser ones."""

import difflib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
_WINDOW = 400  # difflib is quadratic, so long sequences are aligned piece by piece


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


def _matches(a: list[Hashable], b: list[Hashable]) -> Iterator[tuple[int, int]]:
    i = j = 0
    window = _WINDOW
    while i < len(a) and j < len(b):
        if a[i] == b[j]:
            yield i, j
            i, j = i + 1, j + 1
            continue
        matcher = difflib.SequenceMatcher(None, a[i : i + window], b[j : j + window], autojunk=window > _WINDOW)
        blocks = matcher.get_matching_blocks()[:-1]
        if not blocks:
            if i + window >= len(a) and j + window >= len(b):
                return
            window *= 4
            continue
        # Matches near the window's end may be wrong for want of what follows.
        sure = [block for block in blocks if max(block.a, block.b) < window // 2] or blocks[:1]
        for block in sure:
            yield from ((i + block.a + n, j + block.b + n) for n in range(block.size))
        i, j, window = i + sure[-1].a + sure[-1].size, j + sure[-1].b + sure[-1].size, _WINDOW
