"""The tokens that two runs have in common, and those that only one has."""

import functools
from collections.abc import Iterator
from collections.abc import Sequence as Listed
from typing import NamedTuple

import numpy as np

from npu_probe.layouts.tokens.batches import Batch, Integers
from npu_probe.layouts.tokens.sequences import Layout, Match, Sequence, layouts_of, match_sequences


class Rest(NamedTuple):
    """The end of a sequence, from `start` on, which the other run lacks."""

    sequence: Sequence
    start: int
    match: Match | None


class SharedTokens:
    """A token that one run has several times, as in repeated prompts, is listed as often."""

    def __init__(self, target: list[Batch], reference: list[Batch]) -> None:
        self.layouts: tuple[Layout, Layout] = layouts_of(target, reference)
        self.matches = match_sequences(*self.layouts)
        listed = {(m.target.slots[n], m.reference.slots[n]): (m, n) for m in self.matches for n in range(m.length)}
        self.slots = [a for a, _ in listed], [b for _, b in listed]  # where each run has them
        self._places = list(listed.values())

    def __len__(self) -> int:
        return len(self._places)

    def place_of(self, token: int) -> tuple[int, int]:
        """The number of its sequence in the target, and its position there."""
        match, position = self._places[token]
        return match.target.number, position

    @functools.cached_property
    def positions(self) -> Integers:
        return np.array([position for _, position in self._places], np.int64)

    @functools.cached_property
    def following(self) -> Integers:
        """The token after each, in the run that goes on further, or -1."""
        longer = {match: max(match.target.ids, match.reference.ids, key=len) for match in self.matches}
        return np.array([longer[m][n + 1] if n + 1 < len(longer[m]) else -1 for m, n in self._places], np.int64)

    def number_of(self, match: Match, position: int) -> int | None:
        return self._numbers.get((match, position))

    @functools.cached_property
    def _numbers(self) -> dict[tuple[Match, int], int]:
        return {place: number for number, place in enumerate(self._places)}

    @property
    def is_moved(self) -> bool:
        """Whether a sequence that both runs have lies elsewhere in their calls."""
        return any(
            m.target.slots[: m.length] != m.reference.slots[: m.length] for m in self.matches if not m.has_parted
        )

    @property
    def is_shifted(self) -> bool:
        """Whether the runs count a sequence's positions from different starts, and differ in nothing else there."""
        shifts = [
            set(np.subtract(m.target.positions[: m.length], m.reference.positions[: m.length])) for m in self.matches
        ]
        return all(len(each) < 2 for each in shifts) and any(each - {0} for each in shifts)

    def rests(self, side: int) -> Iterator[Rest]:
        """Without the padding that `generate` goes on feeding to a sequence that has ended."""
        shared, best = set(self.slots[side]), {m.of(side): m for m in sorted(self.matches, key=lambda m: m.length)}
        for sequence in self.layouts[side].sequences:
            start = next((n for n, slot in enumerate(sequence.slots) if slot not in shared), None)
            match = best.get(sequence)
            if start is None or (match is None and self.layouts[side].is_filler(sequence)):
                continue
            if not (match and sequence.prompt <= start and self.are_padding(sequence.ids[start:])):
                yield Rest(sequence, start, match)

    def are_padding(self, ids: Listed[int]) -> bool:
        """Whether they all are one token, which a run has also masked."""
        return len(set(ids)) < 2 and set(ids) <= self._masked

    @functools.cached_property
    def _masked(self) -> set[int]:
        batches = (batch for layout in self.layouts for batch in layout.batches)
        return {id for batch in batches for id in batch.ids[~batch.is_real].tolist()}


def unlike_calls(target: Listed[Batch], reference: Listed[Batch]) -> tuple[bool, bool]:
    """For each run, whether it has a call that the other lacks, with those tokens in the same places or flattened."""
    is_flat = target[0].is_flat != reference[0].is_flat

    def key(batch: Batch) -> object:
        return is_flat or batch.ids.shape, batch.ids.tobytes(), batch.is_real.tobytes()

    mine, theirs = set(map(key, target)), set(map(key, reference))
    return bool(mine - theirs), bool(theirs - mine)
