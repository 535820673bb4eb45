"""The first NaN or infinity of a monitored run."""

import numpy as np

from npu_probe.analysis.monitored.culprits import counts, culprit_of
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.inspection import (
    NOTHING_MEASURED,
    NanInspection,
    gaps_of,
    record_again,
    unmeasured_metric_gap,
)
from npu_probe.storage.format import Alert
from npu_probe.storage.merging import Table, Tables
from npu_probe.storage.metrics import NANS, UNCLIPPED, Metric
from npu_probe.storage.reader import Run


def find_in_metrics(run: Run) -> NanInspection:
    """The first metric or alert with a NaN or an infinity.

    Within a step an alert comes first, because it knows the order of backward, and values that were not recorded.
    """
    result = NanInspection()
    alerts = [alert for alert in run.alerts if alert.kind == "nonfinite"]
    overflows: list[int] = []
    for table in Tables(run).each(step for step in run.steps if not alerts or step < alerts[0].step):
        unmeasured = np.isnan(table.figures[:, NANS])
        result.checked += int((~unmeasured).sum())
        if unmeasured.any() and not result.gaps:
            at = int(unmeasured.argmax())
            result.gaps.append(unmeasured_metric_gap(table.rows[at].metric, table.step, table.holder(at)))
        overflows += [table.step] * bool(table.overflow.any())
        if (culprit := _first(table)) is not None:
            result.culprits = [culprit]
            break
    else:
        first = [alert for alert in alerts if (alert.step, alert.inherited) == (alerts[0].step, alerts[0].inherited)]
        result.culprits = list(map(_of_alert, first))
    if overflows:
        result.notes.append(
            f"The loss scaler took back {len(overflows):,} overflow(s), the first in step {overflows[0]}."
        )
    if not result.culprits and run.steps != list(range(len(run.steps))):
        result.notes.append("Not every step was recorded. Between them, a NaN is seen only if it stays in the weights.")
    if result.culprits:
        step = result.culprits[0].step
        result.notes.append(
            f"To find the operator, record with {record_again(f'--steps {step}')} and run `nan` on that."
        )
    result.gaps += gaps_of(run) or [NOTHING_MEASURED] * (not result.checked and not alerts)
    return result


def _first(table: Table) -> Culprit | None:
    is_mask = table.layout.of("activation") & ~(table.figures[:, NANS] > 0)
    bad = table.nonfinite & ~table.overflow & ~is_mask
    if not bad.any():
        return None
    quantity = table.rows[bad.argmax()].metric.quantity
    bad &= table.layout.of(quantity)
    before_clipping = bad & np.isinf(table.figures[:, UNCLIPPED])
    at = int(np.flatnonzero(before_clipping if before_clipping.any() else bad)[-quantity.endswith("grad")])
    metric = table.rows[at].metric
    return culprit_of(
        metric, table.step, table.holder(at), "nonfinite", f"{metric.name} has {counts(table.figures[at])}."
    )


def _of_alert(alert: Alert) -> Culprit:
    metric = Metric(alert.parameter, alert.quantity)
    return culprit_of(metric, alert.step, alert.rank, "nonfinite", f"{metric.name} {alert.detail}.")
