"""Which ranks and steps of two runs are compared with which."""

import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from npu_probe.analysis.align.ranks import layouts_differ
from npu_probe.analysis.phrases import some
from npu_probe.config.values import numbers
from npu_probe.errors import ConfigError, DumpError
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run

Wanted = int | str | Iterable[int | str] | None  # as in a capture: 3, "4-6" or [0, "4-6"]
_MOST_LISTED = 8


class Paired(NamedTuple):
    """Numbers of the target and of the reference."""

    pairs: dict[int, int]
    only_target: list[int]
    only_reference: list[int]


class Choice:
    """What was not chosen is no gap. What was chosen and has no partner is one."""

    def __init__(
        self,
        target: Run,
        reference: Run,
        steps: Wanted,
        ranks: Wanted,
        reference_steps: Wanted,
        reference_ranks: Wanted,
    ) -> None:
        # Rank 0 then stands for all ranks of its job.
        self.merges = ranks is None and reference_ranks is None and layouts_differ(target, reference)
        if self.merges:
            ranks = reference_ranks = 0
        self._dumps = shlex.join([str(target.path), str(reference.path)])
        mine = chosen(target.ranks, ranks, "ranks", "the target")
        if len(mine) == len(reference.ranks) == 1 and reference_ranks is None:
            reference_ranks = reference.ranks
        theirs = _chosen_of_reference(reference.ranks, ranks, reference_ranks, "ranks")
        self._ranks = _pair(mine, theirs, in_order=reference_ranks is not None)
        self.ranks, self.target_ranks, self.reference_ranks = self._ranks.pairs, mine, theirs
        self._merges_ranks = is_monitored(target)
        my_steps = set(chosen(target.steps, steps, "steps", "the target"))
        their_steps = set(_chosen_of_reference(reference.steps, steps, reference_steps, "steps"))
        self.whole_steps = _pair(sorted(my_steps), sorted(their_steps), in_order=reference_steps is not None)
        self._steps = {
            rank: _pair(
                [step for step in target.steps_of(rank) if step in my_steps],
                [step for step in reference.steps_of(other) if step in their_steps],
                in_order=reference_steps is not None,
            )
            for rank, other in self.ranks.items()
        }
        self.steps = {rank: paired.pairs for rank, paired in self._steps.items()}
        self.renumbers_steps = any(a != b for pairs in self.steps.values() for a, b in pairs.items())
        self.skipped: dict[int, list[int]] = {}  # steps that both runs have before a chosen one
        for rank, other in {} if self.renumbers_steps else self.ranks.items():
            shared = set(target.steps_of(rank)) & set(reference.steps_of(other))
            last = max(self.steps[rank], default=0)
            self.skipped[rank] = sorted(step for step in shared - self.steps[rank].keys() if step < last)

    def gaps(self) -> Iterator[str]:
        for noun, paired in self._pairings():
            for side, alone in (("target", paired.only_target), ("reference", paired.only_reference)):
                if alone:
                    yield f"Only the {side} has {noun} {some(alone)}."

    def _pairings(self) -> list[tuple[str, Paired]]:
        by_rank = [("rank", self._ranks), *(("step", each) for each in self._steps.values())]
        if self.merges:
            return [*by_rank, ("step", self.whole_steps)]
        return [("step", self.whole_steps)] if self._merges_ranks else by_rank

    def notes(self) -> Iterator[str]:
        uneven = {noun: each.pairs for noun, each in self._pairings() if each.only_target or each.only_reference}
        for noun, shared in uneven.items():
            numbers = ",".join(map(str, list(shared)[:_MOST_LISTED])) or f"N --reference-{noun}s M"
            yield f"Record the same {noun}s in both, or choose: npu-probe compare {self._dumps} --{noun}s {numbers}"
        for noun, pairs in (("Rank", self.ranks), ("Step", next(iter(self.steps.values()), {}))):
            if any(a != b for a, b in pairs.items()):
                yield f"{noun} {some(list(pairs))} was compared with the reference's {some(list(pairs.values()))}."


def chosen(present: list[int], wanted: Wanted, option: str, owner: str, remedy: str = "") -> list[int]:
    """Each number or range that is asked for must hold one that is present."""
    if wanted is None:
        return present
    try:
        parsed = numbers(wanted)
    except ValueError as error:
        raise ConfigError(f"`{option}` cannot be {wanted!r}. {error}") from None
    for first, last in parsed.ranges:
        if not any(first <= number <= last for number in present):
            noun, span = option[-5:-1], f"{first}" if first == last else f"{first}-{last}"
            raise DumpError(f"There is no {noun} {span} in {owner}. It has {some(present) or 'none'}.{remedy}")
    return [number for number in present if number in parsed]


def _chosen_of_reference(present: list[int], of_both: Wanted, own: Wanted, option: str) -> list[int]:
    if own is not None:
        return chosen(present, own, f"reference_{option}", "the reference")
    return chosen(present, of_both, option, "the reference", f" Choose its own with --reference-{option}.")


def _pair(mine: list[int], theirs: list[int], in_order: bool) -> Paired:
    pairs = dict(zip(mine, theirs, strict=False)) if in_order else {n: n for n in sorted({*mine} & {*theirs})}
    return Paired(pairs, sorted({*mine} - pairs.keys()), sorted({*theirs} - {*pairs.values()}))
