"""What a comparison says of single tokens: the first at which a value is wrong, and their log-probabilities."""

from dataclasses import replace

import numpy as np

from npu_probe.analysis import thresholds
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.judge.outcomes import Finding
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.result import Culprit, TokenScore
from npu_probe.analysis.token_errors import TokenErrors, on_shared_tokens, token_errors
from npu_probe.errors import DumpError
from npu_probe.layouts.tokens.matched import MatchedTokens
from npu_probe.storage.records import Content


def matched_tokens(measured: Measured) -> MatchedTokens | None:
    """None unless both dumps have a row for each token."""
    return measured.target.tokens() if measured.target.tokens else None


def rows_by_token(measured: Measured, target: Content, reference: Content) -> tuple[Content, Content] | None:
    """Two values with a row for each shared token. Those of one call stand for all calls of their module."""
    if (tokens := matched_tokens(measured)) is None:
        return None
    if not measured.target.token_count:
        sides = zip(tokens.mergers, (target, reference), strict=True)
        target, reference = (merger.holders.get(each, each) for merger, each in sides)
    fits = target.size == reference.size and target.line.shape[:2] == reference.line.shape[:2] == (
        1,
        len(tokens.shared),
    )
    return (target, reference) if fits else None


def errors_by_token(rows: tuple[Content, Content], factors: tuple[float, float]) -> TokenErrors | None:
    """For what `rows_by_token` gives. A token that one run lacks has no error."""
    try:
        return (both := on_shared_tokens(*rows)) and token_errors(*both, factors)
    except DumpError:  # which the comparison reports
        return None


def with_position(facts: Facts, finding: Finding, culprit: Culprit) -> Culprit:
    """With the sequence and position, if the dumps hold the value token by token, and the step that has that token."""
    measured = facts.measured
    if finding.value is None or finding.other is None or finding.parameter or not (tokens := matched_tokens(measured)):
        return culprit
    contents = finding.value.content, finding.other.content
    rows = rows_by_token(measured, *contents)
    if not rows or not (errors := errors_by_token(rows, measured.distances.factors(*contents))):
        return culprit
    relative = errors.relative
    least = min(
        relative.max(), max(finding.allowed * thresholds.WRONG_TOKEN, relative.max() * thresholds.LEAST_OF_WORST)
    )
    wrong = np.flatnonzero(
        errors.has_other_gaps if errors.has_other_gaps.any() else (relative >= least) & (relative > 0)
    )
    if not wrong.size:
        return culprit
    first = int(wrong[tokens.shared.positions[wrong].argmin()])
    sequence, position = tokens.shared.place_of(first)
    return replace(culprit, sequence=sequence, position=position, step=tokens.step_of(first))


def token_scores(measured: Measured) -> list[TokenScore]:
    """Of each token whose predecessor has logits in both runs. A follower's logits are the leader's."""
    view = measured.target
    is_wanted = view.token_count or any(each.header.config.get("task") == "tokens" for each in measured.views)
    if not is_wanted or measured.following or not (tokens := matched_tokens(measured)):
        return []
    try:
        mine, theirs = tokens.next_scores
    except DumpError as error:
        measured.distances.problems[str(error)] = None
        return []
    scores = []
    for token in np.flatnonzero(~np.isnan(mine) & ~np.isnan(theirs)).tolist():
        (sequence, position), id = tokens.shared.place_of(token), int(tokens.shared.following[token])
        scores.append(
            TokenScore(tokens.step_of(token), sequence, position + 1, id, float(mine[token]), float(theirs[token]))
        )
    return scores
