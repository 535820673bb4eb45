"""Words for a choice that flipped, such as a generated token: which two, and by what margin."""

import math

from npu_probe.analysis import calls
from npu_probe.analysis.arrays import known_elements
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.records import Content, Value
from npu_probe.summary.model import sketch_distance

_Scores = tuple[Content, Content]  # the target's and the reference's


def describe_flip(facts: Facts, finding: Finding) -> str | None:
    """A sentence, if the finding is a flip or a model's input that holds one."""
    (value, other), record = finding.values, finding.record
    if finding.evidence is Evidence.FLIP:
        ports = facts.pairs[record].inputs if record in facts.pairs and record.kind == "op" else []
        scores = next(((a.content, b.content) for a, b in ports if a and b and not is_discrete(a.dtype)), None)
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
    row = at if rows == mine.size else (at // (mine.size // sequences) + 1) * (rows // sequences) - 1
    a, b = a.reshape(-1, width)[row], b.reshape(-1, width)[row]
    return f"{text}, by a margin of {a[first] - a[second]:.2g} and {b[second] - b[first]:.2g} in their scores."
