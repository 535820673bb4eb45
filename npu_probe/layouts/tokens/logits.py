"""The log-probability that a run gives to the token after each of its tokens."""

import numpy as np
from numpy.typing import NDArray

from npu_probe.layouts.derived import numbers
from npu_probe.layouts.tokens.batches import Integers
from npu_probe.layouts.tokens.rows import Part, TokenRows
from npu_probe.storage.records import Record
from npu_probe.summary import rows as fields

Reals = NDArray[np.float64]
_CHUNK = 2**22  # elements


def logits_of(merged: list[Record]) -> TokenRows | None:
    """The model's result of that name, or one that is as wide as its table of tokens is long."""
    forward = [record for record in merged if record.phase == "forward"]
    tables = (v.shape[0] for r in forward for v in r.inputs if v.role == "parameter" and len(v.shape) == 2)
    vocabulary = next(tables, 0)
    for value in (value for record in forward if record.parent is None for value in record.outputs):
        is_wide = len(value.shape) == 3 and value.shape[-1] >= vocabulary > 0
        if (
            isinstance(value.content, TokenRows)
            and is_wide
            and (value.shape[-1] == vocabulary or "logits" in value.path)
        ):
            return value.content
    return None


def log_probabilities(logits: TokenRows, following: Integers) -> Reals:
    """For each token, of the one that `following` gives. NaN where that is -1, or the dump does not tell."""
    found = np.full(len(following), np.nan)
    for part in logits.parts:
        wanted = following[part.tokens]
        is_known = (wanted >= 0) & (wanted < logits.features[-1])
        part = part._replace(rows=part.rows[is_known], tokens=part.tokens[is_known])
        if part.rows.size and part.content.saved:
            found[part.tokens] = _from_tensor(part, wanted[is_known])
        elif part.rows.size and part.content.logits is not None:
            found[part.tokens] = _from_best(part.axes.by_row(numbers(part.content.logits))[part.rows], wanted[is_known])
    return found


def _from_tensor(part: Part, wanted: Integers) -> Reals:
    whole, found = part.axes.by_row(numbers(part.content)), []
    for chosen in np.array_split(np.arange(len(wanted)), -(-len(wanted) * whole.shape[1] // _CHUNK)):
        rows = whole[part.rows[chosen]].astype(np.float64)
        with np.errstate(invalid="ignore"):
            rows -= rows.max(1, keepdims=True)
            found.append(rows[np.arange(len(rows)), wanted[chosen]] - np.log(np.exp(rows).sum(1)))
    return np.concatenate(found)


def _from_best(kept: NDArray[np.floating], wanted: Integers) -> Reals:
    tokens, logits = np.split(kept[:, fields.BEST :], 2, 1)
    tokens, logits = np.c_[kept[:, fields.NEXT_TOKEN], tokens], np.c_[kept[:, fields.NEXT_LOGIT], logits]
    is_it = tokens == wanted[:, None]
    chosen = logits[np.arange(len(kept)), is_it.argmax(1)].astype(np.float64)
    return np.where(is_it.any(1), chosen - kept[:, fields.TOTAL], np.nan)
