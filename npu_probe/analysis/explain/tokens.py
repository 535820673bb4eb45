"""Words for a choice that flipped, such as a generated token: which two, and by what margin."""

import math

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis import calls
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content, Value
from npu_probe.summary.model import sketch_distance

_Scores = tuple[Content, Content]  # the target's and the reference's


def describe_flip(facts: Facts, finding: Finding) -> str | None:
    """A sentence, if the finding is a flip or a model's input that holds one."""
    (value, other), record = finding.values, finding.record
    if finding.evidence is Evidence.FLIP:
        scores = _scores_of(facts, finding) if record in facts.pairs and not finding.at_input else None
        start = "Rounding flipped a discrete choice, and the results went apart from there."
        return start + _choices(value, other, scores)
    if (
        is_own_token(facts, finding)
        and (scores := _last_scores(facts, finding))
        and _is_last_token(value, other, scores)
    ):
        start = (
            f"Its input `{value.path}` has another last token: rounding may have flipped the choice before this call."
        )
        return start + _choices(value, other, scores)
    return None


def describe_followed(facts: Facts, is_led_by_target: bool) -> list[str]:
    """A sentence for each choice that a follower would have made otherwise, had it been left to itself."""
    found = []
    for finding in dict.fromkeys(facts.judgement.followed_flips):
        (value, other), record = finding.values, finding.record
        scores = _last_scores(facts, finding) if finding.at_input and not record.parent else _scores_of(facts, finding)
        found.append(
            f"`{value.path}` of {record.module or 'the model'} in step {record.step}.{_choices(value, other, scores)}"
        )
    if any(record.phase == "backward" for record in facts.pairs):
        return found
    made: dict[Content, _Scores] = {}  # by the leader's value: it and the follower's own, where it was first made
    for record in facts.measured.target.records:
        for a, b in facts.pairs[record].outputs if record.kind == "module" and record in facts.pairs else ():
            if a and b and len(a.shape) == 3 and a.shape == b.shape:
                made.setdefault((a if is_led_by_target else b).content, (a.content, b.content))
    for pair in (pair for record, pair in facts.pairs.items() if calls.is_root(record)):
        logits = (
            v.content for v in (pair.target if is_led_by_target else pair.reference).outputs if "logits" in v.path
        )
        if (scores := next((made[each] for each in logits if each in made), None)) and (words := _next_tokens(scores)):
            found.append(f"the token after call {pair.target.root} of step {pair.target.step}.{words}")
    return found


def _scores_of(facts: Facts, finding: Finding) -> _Scores | None:
    """Those that the integers may have been chosen by: an operator's input, or another result of the same module."""
    pair, value = facts.pairs[finding.record], finding.values[0]
    ports = pair.inputs if finding.record.kind == "op" else pair.outputs
    reals = ((a, b) for a, b in ports if a and b and not is_discrete(a.dtype) and a.shape)
    return next(((a.content, b.content) for a, b in reals if a.shape[-1] > (value.max or 0)), None)


def _next_tokens(scores: _Scores) -> str:
    """Words for the first sequence whose best next token differs."""
    a, b = (known_elements(content) for content in scores)
    if a is None or b is None or not a.size:
        return ""
    a, b = (each.reshape(scores[0].line.shape)[:, -1] for each in (a, b))
    row = int((a.argmax(1) != b.argmax(1)).argmax())
    first, second = int(a[row].argmax()), int(b[row].argmax())
    return "" if first == second else _margins(first, second, a[row], b[row])


def _margins(first: int, second: int, mine: NDArray[np.float64], theirs: NDArray[np.float64]) -> str:
    margins = f"{mine[first] - mine[second]:.2g} and {theirs[second] - theirs[first]:.2g}"
    return f" The target chose {first} and the reference {second}, by a margin of {margins} in their scores."


def is_own_token(facts: Facts, finding: Finding) -> bool:
    """Whether a model is given other integers, which the run may have chosen itself and not read as data."""
    value = finding.values[0]
    if not (finding.at_input and is_discrete(value.dtype)) or finding.record.parent or finding.distance.special:
        return False
    return not (facts.operators and calls.is_given(value) and not value.content.line.carried)


def _last_scores(facts: Facts, finding: Finding) -> _Scores | None:
    """The result of the root call before this one, unless a backward pass shows that this is training."""
    scores = None if facts.past.state else facts.past.scores
    for record in facts.measured.target.records[: finding.time]:
        if record.phase == "backward":
            return None
        if calls.is_root(record) and record in facts.pairs:
            ports = ((a, b) for a, b in facts.pairs[record].outputs if a and b and len(a.shape) > 1)
            scores = next(((a.content, b.content) for a, b in ports if not is_discrete(a.dtype)), scores)
    distance = scores and facts.measured.distances.between(*scores)
    return scores if distance and distance.absolute else None


def _is_last_token(value: Value, other: Value, scores: _Scores) -> bool:
    """Whether two batches of tokens differ in their last column alone, and the scores are of as many sequences."""
    mine, theirs, shape = known_elements(value.content), known_elements(other.content), scores[0].line.shape
    if mine is None or theirs is None or len(value.shape) != 2 or shape[0] != value.shape[0]:
        return False
    differs = (mine != theirs).reshape(value.shape)
    return not differs[:, :-1].any() and max(mine.max(), theirs.max()) < shape[-1]


def _choices(value: Value, other: Value, scores: _Scores | None) -> str:
    """The first two choices that differ, and by how much each run preferred its own."""
    mine, theirs = known_elements(value.content), known_elements(other.content)
    if mine is None or theirs is None or mine.size != theirs.size or not (mine != theirs).any():
        return ""
    at = int((mine != theirs).argmax())
    first, second = int(mine[at]), int(theirs[at])
    text = f" The target chose {first} and the reference {second}"
    width = scores[0].line.shape[-1] if scores and scores[0].line.shape else 0
    if scores is None or not 0 <= min(first, second) <= max(first, second) < width:
        return f"{text}."
    a, b = (known_elements(content) for content in scores)
    if a is None or b is None:
        spread = (sketch_distance(scores[0].summary, scores[1].summary) or 0.0) / math.sqrt(scores[0].size)
        return f"{text}. The runs' scores differ by {spread:.2g} on average, so the margin was about that or less."
    rows, sequences = a.size // width, mine.size // (value.shape[-1] if len(value.shape) > 1 else 1)
    # Either each choice has a row of scores, or each sequence has several, of which the last counts.
    row = at if rows == mine.size else max(0, (at // (mine.size // sequences) + 1) * (rows // sequences) - 1)
    return _margins(first, second, a.reshape(-1, width)[row], b.reshape(-1, width)[row])
