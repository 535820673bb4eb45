"""The page's view of layers by tokens: each module's error at each token, and the tokens' log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.explain.by_token import errors_by_token, matched_tokens, rows_by_token
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.step_comparison import ComparedStep
from npu_probe.layouts.tokens.rows import TokenRows
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.report.labels import Call
from npu_probe.report.packing import cells, number
from npu_probe.storage.records import Content

MOST_COLUMNS = 2048  # beyond these, neighbouring positions share a column, which shows the worst of them


def token_map(compared: ComparedStep, calls: Sequence[Call]) -> dict[str, Any] | None:
    """None unless the dumps hold values token by token. A row refers to one of `calls` by its place."""
    tokens = matched_tokens(compared.measured)
    if tokens is None or not len(shared := tokens.shared):
        return None
    width = math.ceil(len(shared) / MOST_COLUMNS)
    places = np.array([shared.place_of(token) for token in range(len(shared))])
    keys, column_of = np.unique(places // (1, width), axis=0, return_inverse=True)
    column_of = column_of.reshape(-1)
    lasts = np.zeros(len(keys), np.int64)
    np.maximum.at(lasts, column_of, places[:, 1])
    rows = []
    for at, errors in _errors(compared.measured, calls):
        row = np.full(len(keys), np.nan)
        np.fmax.at(row, column_of, errors)
        rows.append((at, cells(row)))
    if not rows:
        return None
    columns = {(sequence, start): at for at, (sequence, start) in enumerate(keys.tolist())}
    scores: list[list[Any] | None] = [None] * len(keys)
    for score in sorted(compared.result.scores, key=lambda each: abs(each.difference)):
        column = columns[score.sequence, (score.position - 1) // width]  # of the token that predicts it
        scores[column] = [score.position, score.token, number(score.target), number(score.reference)]
    return {
        "columns": np.column_stack([keys * (1, width), lasts]).tolist(),  # sequence, first and last position
        "rows": rows,
        "scores": scores if any(scores) else None,
        "unit": compared.measured.precision.unit,
        "marks": [
            [each.module, each.sequence, each.position]
            for each in compared.result.culprits
            if each.position is not None
        ],
    }


def _errors(measured: Measured, calls: Sequence[Call]) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """For the first real result of each module that has tokens. NaN where only one run has a token."""
    drawn = set[tuple[str, Content]]()
    for at, (record, pair, *_) in enumerate(calls):
        if pair is None or (record.kind, record.phase) != ("module", "forward") or record.recomputed:
            continue
        real = ((a.content, b.content) for a, b in pair.outputs if a and b and not is_discrete(a.dtype))
        rows = next(filter(None, (rows_by_token(measured, *both) for both in real)), None)
        if rows is None or (record.module, rows[0]) in drawn or "complex" in rows[0].line.dtype:
            continue
        drawn.add((record.module, rows[0]))
        if (errors := errors_by_token(rows, (1.0, 1.0))) is not None:
            relative = np.where(errors.has_other_gaps, math.inf, errors.relative)
            for side in rows:
                relative[~side.present if isinstance(side, TokenRows) else []] = np.nan
            yield at, relative
