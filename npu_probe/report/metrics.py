"""A monitored run as text: its alerts, and a step's figures of whole parameters."""

import math
from collections.abc import Iterator

from npu_probe.storage.merging import Table
from npu_probe.storage.metrics import INFS, MAX, MEAN, MIN, NANS, NORM, UNCLIPPED
from npu_probe.storage.reader import Run

_MOST_ALERTS = 10


def alert_lines(run: Run) -> Iterator[str]:
    alerts = run.alerts
    yield from (f"  alert     {alert.kind} at {alert}" for alert in alerts[:_MOST_ALERTS])
    if len(alerts) > _MOST_ALERTS:
        yield f"  alert     {len(alerts) - _MOST_ALERTS:,} more; `npu-probe report` lists them all"
    if not alerts:
        yield f"  alerts    {'none' if run.header().config['monitor'].get('alerts') else 'switched off'}"


def step_remark(table: Table) -> str:
    scale = "" if table.loss_scale is None else f", loss scale {table.loss_scale:g}"
    return scale + ", update skipped" * table.skipped


def metric_line(table: Table, at: int, details: bool) -> str:
    row, figures = table.rows[at], table.figures[at]
    shown = {"norm": NORM, "before clipping": UNCLIPPED} | ({"min": MIN, "max": MAX} if details else {})
    if details or row.metric.quantity == "sign_agreement":
        shown["mean"] = MEAN
    facts = [f"{name} {figures[column]:.5g}" for name, column in shown.items() if not math.isnan(figures[column])]
    facts += [
        f"{int(figures[column])} {what}" for column, what in ((NANS, "NaN"), (INFS, "Inf")) if figures[column] > 0
    ]
    text = f"{row.metric.name}  {row.dtype}{list(row.shape)} {', '.join(facts) or 'not measured'}"
    if row.partial:
        return f"{text} (only {row.size:,} of its {math.prod(row.shape):,} elements)"
    return text if row.owner is None else f"{text} (rank {row.owner})"
