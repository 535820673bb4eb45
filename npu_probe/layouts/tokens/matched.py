"""Two runs' calls of a model, with their tokens matched. Values are merged only when they are asked for."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npu_probe.layouts.tokens.batches import Integers
from npu_probe.layouts.tokens.calls import ModelCall
from npu_probe.layouts.tokens.logits import Reals, log_probabilities, logits_of
from npu_probe.layouts.tokens.merging import Merger, Shared
from npu_probe.layouts.tokens.rows import TokenRows
from npu_probe.layouts.tokens.shared import SharedTokens, unlike_calls


class MatchedTokens:
    """Its lists have an entry for the target and one for the reference. All calls have their ids in the dump."""

    def __init__(self, calls: Sequence[list[ModelCall]], is_sketched: bool) -> None:
        self.calls, self._is_sketched = calls, is_sketched
        self._batches = [[call.batch for call in own if call.batch is not None] for own in calls]
        self.is_accumulated = max(map(len, calls)) > 1
        self.lone_labels = calls[0][0].has_labels != calls[1][0].has_labels  # so only one run has a loss

    @functools.cached_property
    def shared(self) -> SharedTokens:
        return SharedTokens(*self._batches)

    def differ_in_layout(self) -> bool:
        """Other tokens in the same places are for the judge, which knows a flipped choice from another input."""
        unlike = unlike_calls(*self._batches)
        if not all(unlike):  # one run only makes further calls, which may be on the beginnings of the same sequences
            return (
                any(unlike)
                and self.has_all_tokens
                and any(each.before for layout in self.shared.layouts for each in layout.sequences)
            )
        if len(self.calls[0]) == len(self.calls[1]) and all(match.has_parted for match in self.shared.matches):
            return False
        return any(a.ids.shape != b.ids.shape for a, b in zip(*self.calls, strict=False)) or self.shared.is_moved

    @functools.cached_property
    def has_all_tokens(self) -> bool:
        """Whether neither run has further tokens, on which its loss and gradients would depend."""
        return not any(rest for side in (0, 1) for rest in self.shared.rests(side))

    @functools.cached_property
    def mergers(self) -> list[Merger]:
        how = self._is_sketched, self.shared.is_shifted, self.has_all_tokens, self.is_accumulated, not self.lone_labels
        cut = (
            [replace(call, batch=batch) for call, batch in zip(calls, layout.batches, strict=True)]
            for calls, layout in zip(self.calls, self.shared.layouts, strict=True)
        )
        return [Merger(calls, Shared(slots, *how)) for calls, slots in zip(cut, self.shared.slots, strict=True)]

    @functools.cached_property
    def logits(self) -> list[TokenRows | None]:
        return [logits_of(merger.records) for merger in self.mergers]

    @functools.cached_property
    def next_scores(self) -> list[Reals]:
        """The log-probability of the token after each, or NaN."""
        return self.scores_of(self.shared.following)

    def scores_of(self, ids: Integers) -> list[Reals]:
        return [log_probabilities(each, ids) if each else np.full(len(ids), np.nan) for each in self.logits]

    def step_of(self, token: int) -> int:
        """In the target."""
        return self.calls[0][self.shared.slots[0][token][0]].root.step


def match_tokens(calls: Sequence[list[ModelCall]], is_sketched: bool) -> MatchedTokens | None:
    """None unless both runs call a model on tokens, and their dumps have all the ids."""
    is_known = all(calls) and all(call.batch is not None for own in calls for call in own)
    return MatchedTokens(calls, is_sketched) if is_known else None
