"""Checks that the ranks of a monitored run agree on all that they hold copies of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from npu_probe.analysis.monitored.culprits import culprit_of
from npu_probe.analysis.patterns import factor_between
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.inspection import (
    RankInspection,
    after_update,
    ranks_gaps,
    record_again,
    replica_allowance,
    unmeasured_metric_gap,
)
from npu_probe.storage.merging import Table, Tables
from npu_probe.storage.metrics import INFS, NANS, NORM, Metric
from npu_probe.storage.reader import Run

_KINDS = {"param": "parameters", "grad": "gradients"}


def check_metrics(run: Run, ignore: Sequence[str]) -> RankInspection:
    result = RankInspection()
    for table in Tables(run, sketched=True).each(run.steps if len(run.ranks) > 1 else []):
        if found := list(_mismatches(table, ignore, result, is_first=not result.checked)):
            result.culprits = [culprit for culprit in found if culprit.op == found[0].op]
            break
    result.gaps += ranks_gaps(run)
    if not result.checked and not result.gaps:
        result.gaps.append(
            "No two ranks hold the same part of a parameter, so there is nothing for them to agree on. "
            f"To check their collectives, capture with {record_again('--level mix --steps 0')}."
        )
    result.notes.append("The monitor records no collectives, so those were not checked.")
    return result


def _mismatches(table: Table, ignore: Sequence[str], result: RankInspection, is_first: bool) -> Iterator[Culprit]:
    agreed: set[Metric] = set()  # on every rank that holds it
    had_gaps = bool(result.gaps)
    for (metric, _), copies in table.layout.copies.items():
        rows = [
            at for at in copies if not table.layout.partial[at] or table.rows[at].cuts == table.rows[copies[0]].cuts
        ]
        if len(rows) < 2 or any(fnmatchcase(metric.subject, pattern) for pattern in ignore):
            continue
        measured = [at for at in rows if not np.isnan(table.figures[at, NANS])]
        if len(measured) < len(rows) and not had_gaps:
            rank = table.holder(next(at for at in rows if at not in measured))
            result.add_gap(unmeasured_metric_gap(metric, table.step, rank))
        if len(measured) < 2:
            continue
        result.count(_KINDS.get(metric.quantity, "optimizer state"))
        if (found := _odd_one(table, measured)) is not None:
            yield _explain(table, *found, is_first, metric._replace(quantity="grad") in agreed)
        elif len(measured) == len(rows):
            agreed.add(metric)


def _odd_one(table: Table, rows: list[int]) -> tuple[int, int] | None:
    """A replica that differs from the most common one, and that one."""
    votes = Counter(table.fingerprints[at] for at in rows)
    if len(votes) == 1 and None not in table.fingerprints[rows[0]]:
        return None
    usual = min(rows, key=lambda at: (-votes[table.fingerprints[at]], table.nonfinite[at]))
    allowed = replica_allowance(table.rows[usual].dtype)
    return next(((at, usual) for at in rows if _error(table, at, usual) > allowed), None)


def _error(table: Table, at: int, usual: int) -> float:
    if (table.figures[at, NANS : INFS + 1] != table.figures[usual, NANS : INFS + 1]).any():
        return np.inf
    norms = np.nan_to_num(table.figures[[at, usual], NORM])
    distance = np.fmax(np.linalg.norm(table.sketches[at] - table.sketches[usual]), abs(norms[0] - norms[1]))
    return float(distance / (norms[1] or norms[0] or 1))


def _explain(table: Table, odd: int, usual: int, is_first: bool, gradient_agrees: bool) -> Culprit:
    mine, theirs = table.rows[odd], table.rows[usual]
    parts = zip(table.fingerprints[odd], table.fingerprints[usual], mine.ranks, theirs.ranks, strict=False)
    rank, other = next(((a, b) for one, two, a, b in parts if one != two), (mine.ranks[0], theirs.ranks[0]))
    metric, error = mine.metric, _error(table, odd, usual)
    differs = f"{metric.name} differs between rank {rank} and rank {other}"
    if metric.quantity == "grad" and (factor := factor_between(table.sketches[odd], table.sketches[usual], 0.05)):
        scaled = f"{metric.name} on rank {rank} is {factor:.3g} times that on rank {other}"
        cause, detail = "scale", f"{scaled}, as after clipping or unscaling on one rank alone."
    elif metric.quantity == "grad":
        cause, detail = "gradient", f"{differs}, as it does when an all-reduce is missing."
    elif metric.quantity == "param" and is_first:
        cause, detail = "weight", f"{differs} from the first step on. If it is sharded by hand, --ignore it."
    else:
        cause, detail = "update", after_update(differs, gradient_agrees)
    return culprit_of(metric, table.step, rank, cause, detail, error)
