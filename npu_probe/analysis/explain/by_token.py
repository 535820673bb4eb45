"""What a comparison says of single tokens: the first at which a value is wrong, and their log-probabilities."""

from dataclasses import replace

import numpy as np

from npu_probe.analysis import thresholds
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.judge.outcomes import Finding
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.result import Culprit, TokenScore
from npu_probe.analysis.token_errors import on_shared_tokens, token_errors
from npu_probe.errors import DumpError


def with_position(facts: Facts, finding: Finding, culprit: Culprit) -> Culprit:
    """With the sequence and position, if the dumps hold the value token by token, and the step that has that token."""
    view = facts.measured.target
    if (
        finding.value is None
        or finding.other is None
        or finding.parameter
        or not (tokens := view.tokens and view.tokens())
    ):
        return culprit
    contents = [value.content for value in finding.values]
    if not view.token_count:
        contents = [merger.holders.get(each, each) for merger, each in zip(tokens.mergers, contents, strict=True)]
    if any(each.line.shape[:2] != (1, len(tokens.shared)) or each.size != contents[0].size for each in contents):
        return culprit
    factors = facts.measured.distances.factors(finding.value.content, finding.other.content)
    try:
        errors = (both := on_shared_tokens(*contents)) and token_errors(*both, factors)
    except DumpError:  # which the comparison reports
        return culprit
    if not errors:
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
    if not is_wanted or measured.following or not (tokens := view.tokens and view.tokens()):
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
