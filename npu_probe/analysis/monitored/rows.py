"""A compared step of monitored runs, as rows of the usual table."""

import math
from collections.abc import Iterator

from npu_probe.analysis.monitored.pairs import Mask, Pairs
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.tables.rows import COLUMNS, Cell
from npu_probe.storage.merging import Key, Table
from npu_probe.storage.metrics import FIGURES, UNCLIPPED


def rows(pairs: Pairs, judged: Mask, over: Mask, culprit: Culprit | None) -> Iterator[list[Cell]]:
    errors = pairs.relative(pairs.distances)
    for at, key in enumerate(pairs.pairing.keys):
        same = bool(pairs.identical[at])
        result = "unchecked" if not judged[at] else "equal" if same else "over" if over[at] else "within"
        facts = _facts("target", pairs.target, pairs.rows[0][at]) | _facts(
            "reference", pairs.reference, pairs.rows[1][at]
        )
        facts["reference_name"] = pairs.reference.rows[pairs.rows[1][at]].metric.name
        if judged[at]:
            facts |= {"basis": "same bits" if same else "estimated", "relative_l2": float(errors[at])}
        yield _row(pairs.target.step, key, result, culprit, facts)
    for side, keys in (("target", pairs.pairing.only_target), ("reference", pairs.pairing.only_reference)):
        yield from (_row(pairs.target.step, key, f"only in {side}", culprit, {}) for key in keys)


def _facts(side: str, table: Table, at: int) -> dict[str, Cell]:
    row = table.rows[at]
    figures = zip(FIGURES[:UNCLIPPED], table.figures[at].tolist(), strict=False)
    facts: dict[str, Cell] = {name: figure for name, figure in figures if not math.isnan(figure)}
    return {f"{side}_{name}": fact for name, fact in (facts | {"dtype": row.dtype, "shape": str([*row.shape])}).items()}


def _row(step: int, key: Key, result: str, culprit: Culprit | None, facts: dict[str, Cell]) -> list[Cell]:
    metric, owner = key
    is_culprit = culprit is not None and culprit.name == metric.name and owner in (None, culprit.rank)
    cells = facts | {"step": step, "rank": owner, "name": metric.name, "module": metric.module, "op": metric.quantity}
    cells |= {"phase": metric.phase, "side": "output", "call_result": "culprit" if is_culprit else result}
    return [cells.get(column) for column in COLUMNS]
