"""Decides what it means that only one run has a token: another input, a gap, or nothing that matters."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npu_probe.analysis.phrases import counted, some
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.layouts.tokens.matched import MatchedTokens
from npu_probe.layouts.tokens.rows import TokenRows
from npu_probe.layouts.tokens.sequences import Match
from npu_probe.layouts.tokens.shared import Rest

_SIDES = ("target", "reference")
_LIKELY = 2.0  # times its chance among all tokens, for one that a run may have sampled


class LoneTokens:
    """The `culprits`, `gaps` and `notes` that follow from the ids of two runs."""

    def __init__(self, tokens: MatchedTokens, split_batch: list[bool]) -> None:
        self._tokens, self._shared = tokens, tokens.shared
        self.gaps: list[str] = []
        self.notes: list[str] = []
        parted = [match for match in self._shared.matches if match.has_parted]
        self.culprits = [self._other_prompt(match) for match in parted if not _is_generated(match)][:1]
        if flipped := list(filter(_is_generated, parted)):
            self.gaps.append(self._of_flips(flipped))
        rests = [[r for r in self._shared.rests(side) if not self._is_last_draw(r, side)] for side in (0, 1)]
        for side in (0, 1):
            needs_all = split_batch[1 - side] or any(rest.match is None for rest in rests[1 - side])
            self._add_rests(side, rests[side], needs_all)
            self.gaps += list(self._without_logits(side))[:1]
        self._add_results()

    def _other_prompt(self, match: Match) -> Culprit:
        mine, theirs, at = match.target.ids, match.reference.ids, match.length
        detail = f"The tokens differ from position {at} on: {some(mine[at:])} against {some(theirs[at:])}."
        culprit = culprit_at(self._tokens.calls[0][match.target.slots[at][0]].root, "input", detail)
        return replace(culprit, sequence=match.target.number, position=at)

    def _of_flips(self, matches: list[Match]) -> str:
        first = matches[0]
        chosen = [each.ids[first.length] for each in (first.target, first.reference)]
        text = f"The runs generate other tokens in {counted(len(matches), 'sequence')}, and the rest was not compared. "
        text += f"At position {first.length} of sequence {first.target.number} the target has {chosen[0]}"
        text += f" and the reference {chosen[1]}"
        if (token := self._shared.number_of(first, first.length - 1)) is not None:
            is_it = np.arange(len(self._shared)) == token
            scores = np.array([self._tokens.scores_of(np.where(is_it, each, -1)) for each in chosen])[..., token]
            a, b = scores[0] - scores[1]
            text += "" if math.isnan(a + b) else f", by a margin of {a:.2g} and {-b:.2g} in their logits"
        return f"{text}. Give one run's tokens to a single forward pass of the other."

    def _is_last_draw(self, rest: Rest, side: int) -> bool:
        """Whether it is the token that the other run drew last, and so never fed to its model."""
        other = rest.match and not rest.match.has_parted and rest.match.of(1 - side)
        if rest.match is None or not other or not (other.is_decoded or other.before):
            return False
        token, logits = self._shared.number_of(rest.match, rest.start - 1), self._tokens.logits[1 - side]
        if token is None or logits is None or not self._shared.are_padding(rest.sequence.ids[rest.start + 1 :]):
            return False
        known = [each[token] for each in self._tokens.next_scores if not math.isnan(each[token])]
        return bool(known) and known[0] > math.log(_LIKELY / logits.features[-1])

    def _add_rests(self, side: int, rests: list[Rest], needs_all: bool) -> None:
        """Sequences beside the shared ones are no gap, unless the other run has some of its own in their place.

        Nor may a job that splits its batch lack any, as a rank would then have dropped them.
        """
        name, calls = _SIDES[side], {call for call, _ in self._shared.slots[side]}
        if lost := self._shared.layouts[side].lost:
            what = f"{counted(lost, 'token')} whose sequences began unrecorded"
            self.gaps.append(f"The {name} has {what}. Record the prompt too.")
        elif not rests and (idle := len(self._tokens.calls[side]) - len(calls)):
            self.notes.append(f"The {name} makes {counted(idle, 'call')} on dummy tokens, which count for nothing.")
        mates = {r.sequence: r for r in rests if r.match is None and any(c in calls for c, _ in r.sequence.slots)}
        if mates:
            what = f"sequence {some([each.number for each in mates])} in its batch"
            (self.gaps if needs_all else self.notes).append(f"Only the {name} has {what}, which was not compared.")
        if others := [r for r in rests if r.sequence not in mates and not (r.match and r.match.has_parted)]:
            count, (sequence, start, _) = sum(len(rest.sequence.ids) - rest.start for rest in others), others[0]
            first = f"The first is at position {start} of its sequence {sequence.number}"
            self.gaps.append(f"Only the {name} has {counted(count, 'token')}. {first}. Give both runs the same tokens.")
        records = (record for call in self._tokens.calls[side] for record in call.records)
        if not self._tokens.has_all_tokens and any(record.phase == "backward" for record in records):
            remedy = "Give both runs the same tokens, or record with `--phases forward`."
            self.gaps.append(f"The {name}'s gradients were not compared, because they sum over other tokens. {remedy}")

    def _add_results(self) -> None:
        """A model may give its result for only some tokens. Each sequence needs one that both runs have."""
        tokens = self._tokens
        results = [
            [v for r in merger.records if r.parent is None and r.phase == "forward" for v in r.outputs]
            for merger in tokens.mergers
        ]
        rows = [[value.content for value in own if isinstance(value.content, TokenRows)] for own in results]
        present = [np.logical_and.reduce([each.present for each in own]) for own in rows if own]
        if len(present) == 2:
            checked = {self._shared.place_of(token)[0] for token in np.flatnonzero(present[0] & present[1]).tolist()}
            if lacking := sorted({match.target.number for match in self._shared.matches if match.length} - checked):
                remedy = "Check which rows the model keeps, and pad on the left."
                self.gaps.append(f"The runs give no result for the same token of sequence {some(lacking)}. {remedy}")
            for side in (0, 1):
                if count := int((present[side] & ~present[1 - side]).sum()):
                    has_nan = any(each.summary.nan_count or each.summary.inf_count for each in rows[side])
                    what = (
                        f"Only the {_SIDES[side]} gives results for {counted(count, 'token')}, which were not compared."
                    )
                    (self.gaps if has_nan else self.notes).append(what + " Its results hold NaN or Inf." * has_nan)
        for side, calls in enumerate(tokens.calls):
            losses = [value for call in calls for value in call.root.outputs if tokens.lone_labels and not value.shape]
            if losses:
                has_nan = any(value.nan_count or value.inf_count for value in losses)
                what = f"Only the {_SIDES[side]} is given labels, so its loss was not compared."
                (self.gaps if has_nan else self.notes).append(what + " It is not finite." * has_nan)

    def _without_logits(self, side: int) -> Iterator[str]:
        """A run may compute logits for only some tokens. It must not have drawn a token from those of another."""
        if (logits := self._tokens.logits[side]) is None:
            return
        for match in self._shared.matches:
            sequence = match.of(side)
            last = self._shared.number_of(match, sequence.prompt - 1)
            if sequence.is_decoded and last is not None and not logits.present[last]:
                where = f"sequence {sequence.number} at position {sequence.prompt}"
                remedy = "Check which rows it keeps of its logits, and pad on the left."
                yield f"The {_SIDES[side]} goes on with {where} without logits for the token before. {remedy}"


def _is_generated(match: Match) -> bool:
    """Whether both runs chose the tokens in which they differ, and were not given them."""
    return match.length >= max(match.target.prompt, match.reference.prompt)
