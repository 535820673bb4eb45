"""Brings two runs that lay their tokens out differently to one call each, with a row for each token that both have."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import is_update
from npu_probe.analysis.choice import some
from npu_probe.analysis.result import Culprit, TokenScore, culprit_at
from npu_probe.layouts.tokens.logits import Reals, log_probabilities, logits_of
from npu_probe.layouts.tokens.merging import Merger, ModelCall, Shared, model_calls
from npu_probe.layouts.tokens.sequences import Match
from npu_probe.layouts.tokens.shared import Rest, SharedTokens, are_twins
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record

_SIDES = ("target", "reference")
_LIKELY = 2.0  # times its chance among all tokens, for one that a run may have sampled
_NEEDS_ROWS = "Record both with `npu-probe run --task tokens`, which compares them token by token."
_OUTSIDE = "Only the edges of modules were compared, and not their operators or the code outside the model."
_WEIGHTED = "The losses were added up as they were differentiated: each times the gradient that it was given."
_SHIFTED = "The runs count positions from different starts, so rotary tables were compared only by their effect."


def by_token(target: View, reference: View) -> tuple[View, View]:
    """Runs with one layout stay as they are, but know their tokens if their dumps have rows."""
    views = target, reference
    if any(view.header.format != fmt.FORMAT_NAME for view in views):
        return views
    is_by_row = all(has_rows(view.header) for view in views)
    tokens = Tokens(target, reference)
    if _given(target) == _given(reference) or not all(tokens.calls):
        return (replace(target, tokens=tokens), reference) if is_by_row else views
    if not tokens.differ_in_layout():
        return (replace(target, tokens=tokens), reference) if is_by_row else _advised(tokens, *views)
    if not is_by_row:
        return _unchecked(target, reference)
    return tokens.aligned()


def has_rows(header: fmt.Header) -> bool:
    return header.format == fmt.FORMAT_NAME and header.config.get("task") in ("tokens", "tensor")


def _given(view: View) -> list[object]:
    roots = (r for r in view.records if r.parent is None and r.line.kind == "module" and r.line.phase == "forward")
    return [value.fingerprint for root in roots for value in root.inputs if value.role == "activation"]


def _advised(tokens: "Tokens", target: View, reference: View) -> tuple[View, View]:
    """A dump of statistics holds up to 64 ids. With more, only the shapes can hint at another layout."""
    if tokens.shared is not None or tokens.shapes[0] == tokens.shapes[1]:
        return target, reference
    mine, theirs = ({call.ids.fingerprint for call in calls} for calls in tokens.calls)
    if mine <= theirs or theirs <= mine:
        return target, reference
    if [shape[:-1] for shape in tokens.shapes[0]] != [shape[:-1] for shape in tokens.shapes[1]]:
        return _unchecked(target, reference)
    return target.noting(
        f"If the runs only pad the same tokens differently, that is no fault. {_NEEDS_ROWS}"
    ), reference


def _unchecked(target: View, reference: View) -> tuple[View, View]:
    gap = f"The runs lay their tokens out differently, and statistics cannot tell one token from another. {_NEEDS_ROWS}"
    return replace(target, records=[], gaps=(*target.gaps, gap)), replace(reference, records=[])


class Tokens:
    """The tokens of one step of two runs. Nothing is read until it is asked for."""

    def __init__(self, target: View, reference: View) -> None:
        self._views = target, reference
        self.is_aligned = False  # the views hold the merged calls

    @functools.cached_property
    def calls(self) -> list[list[ModelCall]]:
        return [model_calls(view.records) for view in self._views]

    @property
    def shapes(self) -> list[list[tuple[int, ...]]]:
        return [[call.ids.shape for call in calls] for calls in self.calls]

    @functools.cached_property
    def shared(self) -> SharedTokens | None:
        """None unless both dumps have the ids of all calls."""
        mine, theirs = ([call.batch for call in calls if call.batch is not None] for calls in self.calls)
        is_whole = mine and theirs and [len(mine), len(theirs)] == list(map(len, self.calls))
        return SharedTokens(mine, theirs) if is_whole else None

    def differ_in_layout(self) -> bool:
        """Other tokens in the same places are for the judge, which knows a flipped choice from another input."""
        if (shared := self.shared) is None or are_twins(*(layout.batches for layout in shared.layouts)):
            return False
        if len(self.calls[0]) == len(self.calls[1]) and all(match.has_parted for match in shared.matches):
            return False
        if all(a == b for a, b in zip(*self.shapes, strict=False)):
            return shared.is_moved
        return True

    @functools.cached_property
    def mergers(self) -> list[Merger]:
        assert self.shared is not None
        is_sketched = any(view.header.config.get("task") != "tensor" for view in self._views)
        is_all = not any(rest for side in (0, 1) for rest in self.shared.rests(side))
        how = is_sketched, self.shared.is_shifted, is_all, max(map(len, self.calls)) > 1
        return [Merger(calls, Shared(slots, *how)) for calls, slots in zip(self.calls, self.shared.slots, strict=True)]

    @functools.cached_property
    def _log_probabilities(self) -> list[Reals]:
        assert self.shared is not None
        following, logits = self.shared.following(), [logits_of(merger.records) for merger in self.mergers]
        return [log_probabilities(each, following) if each else np.full(len(following), np.nan) for each in logits]

    def step_of(self, token: int) -> int:
        """In the target."""
        assert self.shared is not None
        return self.calls[0][self.shared.slots[0][token][0]].root.step

    def scores(self) -> list[TokenScore]:
        """Of each token whose predecessor has logits in both runs."""
        if self.shared is None:
            return []
        (mine, theirs), following, found = self._log_probabilities, self.shared.following(), []
        for token in np.flatnonzero(~np.isnan(mine) & ~np.isnan(theirs)).tolist():
            sequence, position = self.shared.place_of(token)
            found.append(
                TokenScore(
                    self.step_of(token),
                    sequence,
                    position + 1,
                    int(following[token]),
                    float(mine[token]),
                    float(theirs[token]),
                )
            )
        return found

    def aligned(self) -> tuple[View, View]:
        assert self.shared is not None
        self.is_aligned = True
        notes = [self._inferred(), _OUTSIDE, *[_SHIFTED] * self.shared.is_shifted]
        gaps: list[str] = []
        for side in (0, 1):
            for is_gap, sentence in self._of_rests(side):
                (gaps if is_gap else notes).append(sentence)
        gaps += self._of_results()
        if max(map(len, self.calls)) > 1 and all(any(not v.shape for v in c[0].root.outputs) for c in self.calls):
            notes.append(_WEIGHTED)
        target, reference = (self._merged_view(side) for side in (0, 1))
        culprits = (*target.culprits, *self._other_prompts())
        return replace(target, tokens=self, gaps=(*target.gaps, *gaps), culprits=culprits).noting(*notes), reference

    def _merged_view(self, side: int) -> View:
        """Updates and other models stay. Code without weights, such as a loss or a sampler, counts by its effect."""
        view, merger = self._views[side], self.mergers[side]
        inside = {record for call in self.calls[side] for record in call.records}
        others = [r for r in view.records if r not in inside and r.kind != "op" and not self._is_loose(r)]
        others = [r for r in others if merger.has_all_tokens or not is_update(r)]
        kept = set(others)
        return replace(
            view, records=merger.records + others, set_aside=view.set_aside + [r for r in view.records if r not in kept]
        )

    @staticmethod
    def _is_loose(record: Record) -> bool:
        given = (record.forward or record).inputs
        return record.kind == "module" and record.parent is None and all(value.role != "parameter" for value in given)

    def _inferred(self) -> str:
        assert self.shared is not None
        sequences = len({match.target for match in self.shared.matches if match.length})
        where = [_count(len(calls), "call") for calls in self.calls]
        return (
            f"The runs lay their tokens out differently, in {where[0]} and in {where[1]}. "
            f"{_count(len(self.shared), 'token')} of {_count(sequences, 'sequence')} were matched by their ids."
        )

    def _other_prompts(self) -> list[Culprit]:
        assert self.shared is not None
        for match in self.shared.matches:
            if match.has_parted and not _is_generated(match):
                (mine, theirs), at = (each.ids for each in match[:2]), match.length
                detail = f"The tokens differ from position {at} on: {some(mine[at:])} against {some(theirs[at:])}."
                culprit = culprit_at(self.calls[0][match.target.slots[at][0]].root, "input", detail)
                return [replace(culprit, sequence=match.target.number, position=at)]
        return []

    def _of_rests(self, side: int) -> Iterator[tuple[bool, str]]:
        """Sentences on the tokens that only this run has, each with whether it is a gap."""
        assert self.shared is not None
        name, rests = _SIDES[side], [rest for rest in self.shared.rests(side) if not self._is_last_draw(rest, side)]
        if lost := self.shared.layouts[side].lost:
            yield (
                True,
                f"The {name} has {_count(lost, 'token')} whose sequences began unrecorded. Record the prompt too.",
            )
        calls = {call for call, _ in self.shared.slots[side]}
        if not rests and (idle := len(self.calls[side]) - len(calls)):
            yield (
                False,
                f"The {name} makes {_count(idle, 'call')} with only padding or dummy tokens, which were left out.",
            )
        mates = [r for r in rests if r.match is None and any(call in calls for call, _ in r.sequence.slots)]
        if mates:
            numbers = some([rest.sequence.number for rest in mates])
            is_gap = any(rest.match is None for rest in self.shared.rests(1 - side))
            yield is_gap, f"Only the {name} has sequence {numbers} in its batch, which was not compared."
        parted = [r for r in rests if r.match and r.match.has_parted]
        if side == 0 and (flipped := [r.match for r in parted if r.match and _is_generated(r.match)]):
            yield True, self._of_flips(flipped)
        if others := [rest for rest in rests if rest not in mates and rest not in parted]:
            count, (sequence, start, _) = sum(len(rest.sequence.ids) - rest.start for rest in others), others[0]
            first = f"The first is at position {start} of its sequence {sequence.number}"
            yield True, f"Only the {name} has {_count(count, 'token')}. {first}. Give both runs the same tokens."
        if not self.mergers[side].has_all_tokens and any(r.phase != "forward" for r in self._views[side].records):
            remedy = "Give both runs the same tokens, or record with `--phases forward`."
            yield True, f"The {name}'s gradients were not compared, because they sum over other tokens. {remedy}"

    def _is_last_draw(self, rest: Rest, side: int) -> bool:
        """Whether it is the token that the other run drew last, and so never fed to its model."""
        assert self.shared is not None
        if rest.match is None or rest.match.has_parted or not rest.match.of(1 - side).is_decoded:
            return False
        token, logits = self.shared.number_of(rest.match, rest.start - 1), logits_of(self.mergers[1 - side].records)
        if token is None or logits is None or not self.shared.are_padding(rest.sequence.ids[rest.start + 1 :]):
            return False
        known = [each[token] for each in self._log_probabilities if not math.isnan(each[token])]
        return bool(known) and known[0] > math.log(_LIKELY / logits.features[-1])

    def _of_flips(self, matches: list[Match]) -> str:
        assert self.shared is not None
        first, token = matches[0], self.shared.number_of(matches[0], matches[0].length - 1)
        chosen = [each.ids[first.length] for each in (first.target, first.reference)]
        text = f"The runs generate other tokens in {_count(len(matches), 'sequence')}, and the rest was not compared. "
        text += f"At position {first.length} of sequence {first.target.number} the target has {chosen[0]}"
        text += f" and the reference {chosen[1]}"
        logits = [each for merger in self.mergers if (each := logits_of(merger.records))]
        if token is not None and len(logits) == 2:
            wanted = [np.where(np.arange(len(self.shared)) == token, each, -1) for each in chosen]
            a, b = (np.subtract(*(log_probabilities(each, w)[token] for w in wanted)) for each in logits)
            text += "" if math.isnan(a + b) else f", by a margin of {a:.2g} and {-b:.2g} in their logits"
        return f"{text}. Give one run's tokens to a single forward pass of the other."

    def _of_results(self) -> Iterator[str]:
        """A run may compute logits for only some tokens. It must not have drawn a token from those of another."""
        assert self.shared is not None
        for side, merger in enumerate(self.mergers):
            logits = logits_of(merger.records)
            for match in self.shared.matches if logits is not None and not logits.present.all() else ():
                sequence, last = match.of(side), self.shared.number_of(match, match.of(side).prompt - 1)
                if logits and sequence.is_decoded and last is not None and not logits.present[last]:
                    where = f"sequence {sequence.number} at position {sequence.prompt}"
                    remedy = "Check which rows it keeps of its logits, and pad on the left."
                    yield f"The {_SIDES[side]} goes on with {where} without logits for the token before. {remedy}"
                    break


def _is_generated(match: Match) -> bool:
    """Whether both runs chose the tokens in which they differ, and were not given them."""
    return match.length >= max(match.target.prompt, match.reference.prompt)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
