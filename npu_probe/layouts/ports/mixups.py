"""Links that the names speak against.

Content finds a tensor under any name, also under a wrong one. A run would show that by its results. In a checkpoint
only the other names can.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from npu_probe.layouts.ports.weights import Basis, Link, Weight, kind_of, numbers_in

_DIGITS = re.compile(r"\d+")
_Found = Iterator[tuple[Link, str]]


def mixups(links: Sequence[Link]) -> dict[Weight, str]:
    """The wholes of such links, each with the reason. What a map or equal names have linked is not doubted."""
    found = itertools.chain(_against_names(links), _against_other_layers(links), _against_numbers(links))
    return {link.whole: reason for link, reason in found if link.basis is not Basis.NAME}


def _grouped(links: Sequence[Link], key: Callable[[Link], Hashable]) -> list[list[Link]]:
    groups: dict[Hashable, list[Link]] = defaultdict(list)
    for link in links:
        groups[key(link)].append(link)
    return list(groups.values())


def _kinds(link: Link) -> tuple[str, str]:
    return kind_of(link.of(0).place), kind_of(link.of(1).place)


def _endings(kind: str) -> list[tuple[str, ...]]:
    words = tuple(kind.split("."))
    return [words[start:] for start in range(len(words))]


def _against_names(links: Sequence[Link]) -> _Found:
    """Each of the two names ends more like that of another tensor of its size than like its partner's."""
    for group in _grouped(links, lambda link: (link.part.content.size, len(numbers_in(link.part.place)))):
        known = [{end for link in group for end in _endings(_kinds(link)[side])} for side in (0, 1)]
        for link in group:
            mine, theirs = (set(_endings(kind)) for kind in _kinds(link))
            if (mine - theirs) & known[1] and (theirs - mine) & known[0]:
                yield link, "equal, but each name is more like another tensor's"


def _against_other_layers(links: Sequence[Link]) -> _Found:
    """Each of the two kinds has another partner at least as often."""
    counts = Counter(map(_kinds, links))
    partners: dict[tuple[int, str], list[tuple[str, str]]] = defaultdict(list)
    for kinds in counts:
        for end in enumerate(kinds):
            partners[end].append(kinds)
    odd = {
        kinds
        for kinds, count in counts.items()
        if all(any(other != kinds and counts[other] >= count for other in partners[end]) for end in enumerate(kinds))
    }
    yield from ((link, "equal, but other layers pair these names otherwise") for link in links if _kinds(link) in odd)


def _against_numbers(links: Sequence[Link]) -> _Found:
    """Numbers inside a word, as in `layer_3`, must count the same way on both sides."""

    def numbers(link: Link, side: int) -> list[int]:
        return [*map(int, _DIGITS.findall(link.of(side).place))]

    def pattern(link: Link) -> Hashable:
        return link.part.shape, *(_DIGITS.sub("*", link.of(side).place) for side in (0, 1))

    for group in _grouped(links, pattern):
        mine = sorted(group, key=lambda link: (numbers(link, 0), numbers(link, 1)))
        theirs = sorted(group, key=lambda link: (numbers(link, 1), numbers(link, 0)))
        for a, b in zip(mine, theirs, strict=True):
            yield from [(a, "equal, but numbered in another order")] * (a is not b)
