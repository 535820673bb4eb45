"""Attention rows that may see no key at all, as left padding under a causal mask leaves them.

Their results mean nothing, and depend on the mask's form: a boolean mask gives zeros, float32's minimum gives the
mean of all values, and float16's minimum lets large scores through.
"""

import math
from collections.abc import Sequence

from npu_probe.storage.records import Content, Record


def blind_row_noise(target: Sequence[Record], reference: Sequence[Record]) -> dict[Content, float]:
    """The target's masks and masked scores that have such rows, with the error to expect. Empty if the forms agree."""
    mine = _with_blind_rows(target)
    return mine if mine and set(map(_form, mine)) != set(map(_form, _with_blind_rows(reference))) else {}


def _form(mask: Content) -> str:
    if mask.summary.inf_count:
        return "infinite"
    return mask.line.dtype if mask.line.dtype in ("bool", "float16") else "huge"


def _with_blind_rows(records: Sequence[Record]) -> dict[Content, float]:
    paddings: dict[tuple[int | None, int, int], int] = {}  # by root call, batch size and length
    squares: dict[Content, int | None] = {}
    for record in records:
        for value in record.inputs:
            line, summary = value.content.line, value.content.summary
            if len(line.shape) == 4 and line.shape[2] == line.shape[3]:
                squares[value.content] = record.root
            elif len(line.shape) == 2 and (summary.min, summary.max) == (0, 1):
                paddings.setdefault((record.root, line.shape[0], line.shape[1]), _zeros(value.content))
    found = {}
    for content, root in squares.items():
        batch, heads, length, _ = content.line.shape
        if heads and (padded := paddings.get((root, batch, length))):
            summary = content.summary
            hidden = (
                _zeros(content) if content.line.dtype == "bool" else summary.masked_count + (summary.inf_count or 0)
            )
            # Beyond the causal triangle, a pad on the right hides under half of its column, and one on the left more.
            if hidden / heads - batch * length * (length - 1) / 2 > padded * (length + 1) / 2:
                found[content] = math.sqrt(padded / (batch * length)) / 4
    return found


def _zeros(content: Content) -> int:
    """Of a tensor of zeros and ones."""
    norm = content.summary.norm
    return 0 if norm is None else content.size - round(norm**2)
