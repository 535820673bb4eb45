"""How many discrete choices, such as tokens or experts, an error in their scores may flip."""

import math

import numpy as np

from npu_probe.analysis.distance import Distance
from npu_probe.analysis.thresholds import FLIPS_PER_ERROR, MOST_FLIPS, WIDEST_CHOICE
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content


def count_flips(value: Content, other: Content, distance: Distance) -> float:
    """How many integers differ: counted where the dumps hold them, and else estimated from their spread."""
    size = value.size
    if size <= 2**20 and (a := known_elements(value)) is not None and (b := known_elements(other)) is not None:
        return max(1.0, float(np.count_nonzero(a != b)))
    first, second = value.summary, other.summary
    if abs((first.mean or 0) - (second.mean or 0)) * size > 4 * distance.absolute and value.line.dtype != "bool":
        return size  # flips go up as often as down, and these are all shifted one way
    variance = max((each.norm or 0) ** 2 / size - (each.mean or 0) ** 2 for each in (first, second))
    step = 1.0 if value.line.dtype == "bool" else max(1.0, 2 * variance)
    return min(max(1.0, distance.absolute**2 / step), size)


def flips_explained(error: float, size: int, width: int) -> float:
    """How many of `size` choices may flip, where each `width` of them are the best of scores that are `error` off."""
    mean = size * min(MOST_FLIPS, FLIPS_PER_ERROR * error * min(width, WIDEST_CHOICE))
    return min(mean + 2 * math.sqrt(mean), MOST_FLIPS * size) + 2 if mean > 1e-3 else 0.0


def margins_explain(choices: tuple[Content, Content], scores: tuple[Content, Content], unit: float) -> bool | None:
    """Whether each index that differs points at scores that are closer than their errors. None without the scores."""
    found = [known_elements(each) if each.size <= 2**24 else None for each in (*choices, *scores)]
    width = scores[0].line.shape[-1] if scores[0].line.shape else 0
    if not width or scores[0].size != scores[1].size or choices[0].size * width % scores[0].size:
        return None
    rows = [each.reshape(scores[0].size // width, -1) for each in found if each is not None]
    if len(rows) < 4 or not all(each.min() >= 0 and each.max() < width for each in rows[:2]):
        return None
    mine, theirs = (np.take_along_axis(rows[3], each.astype(np.int64), 1) for each in rows[:2])
    with np.errstate(invalid="ignore"):
        error = np.fmax.reduce(np.abs(rows[2] - rows[3]), 1, initial=0.0, keepdims=True)
        return not (np.abs(mine - theirs) > 2 * error + unit * np.abs(theirs)).any()


def offset_of(scores: Content) -> float:
    """Their rms over their standard deviation. Scores that share a large offset are told apart by fewer bits."""
    summary = scores.summary
    if not summary.norm or is_discrete(scores.line.dtype) or summary.left_out or scores.size < 2:
        return 1.0
    return 1 / math.sqrt(max(1e-8, 1 - (summary.mean or 0) ** 2 * scores.size / summary.norm**2))


def last_tokens_tie(mine: Content, theirs: Content, scores: Content, unit: float, may_differ_before: bool) -> bool:
    """Whether each sequence's last tokens in two runs had the same score, but for rounding, in the call before."""
    ours, others, known = known_elements(mine), known_elements(theirs), known_elements(scores)
    if ours is None or others is None or known is None or len(mine.line.shape) != 2 or len(scores.line.shape) < 2:
        return False
    (batch, _), width = mine.line.shape, scores.line.shape[-1]
    a, b = (each.reshape(batch, -1).astype(np.int64) for each in (ours, others))
    if scores.line.shape[0] != batch or not 0 <= min(a.min(), b.min()) <= max(a.max(), b.max()) < width:
        return False
    last = known.reshape(batch, -1, width)[:, -1]
    first, second = (np.take_along_axis(last, each[:, -1:], 1) for each in (a, b))
    is_tie = (np.abs(first - second) <= 2 * unit * np.abs(first)).all()
    return bool(is_tie and (may_differ_before or (a[:, :-1] == b[:, :-1]).all()))


def continues(tokens: Content, before: Content | None) -> bool:
    """Whether a batch is one more token for each sequence of the batch before: alone, or at the end of it."""
    if before is None or len(tokens.line.shape) != 2 or before.line.shape[:1] != tokens.line.shape[:1]:
        return False
    if tokens.line.shape[1] == 1:
        return True
    now, then = known_elements(tokens), known_elements(before)
    return now is not None and then is not None and np.array_equal(now.reshape(tokens.line.shape)[:, :-1].ravel(), then)
