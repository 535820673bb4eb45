"""An event file of a monitored run: scalars, histograms, and the alerts as text."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_probe.errors import ConfigError
from npu_probe.interop.export.output import MetricSteps, Output
from npu_probe.storage.format import HISTOGRAM_BINS, HISTOGRAM_LIMIT, Alert
from npu_probe.storage.merging import Table
from npu_probe.storage.metrics import FIGURES, MAX, MEAN, MIN, NORM, UNCLIPPED

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise ConfigError("This export needs TensorBoard. Run `pip install tensorboard`, or use --to csv.") from None

_UPPER_EDGES = np.linspace(-HISTOGRAM_LIMIT, HISTOGRAM_LIMIT, HISTOGRAM_BINS + 1).tolist()


def write_metrics(steps: MetricSteps, output: Output) -> None:
    with contextlib.closing(RecordWriter(output.create("events.out.tfevents.npu_probe"))) as file:
        file.write(Event(file_version="brain.Event:2").SerializeToString())
        for table, rows in steps:
            event = Event(step=table.step)
            for at in rows:
                for tag, figure in _scalars(table, at):
                    event.summary.value.add(tag=tag, simple_value=figure)
                if at in table.histograms:
                    _add_histogram(event, table, at)
            file.write(event.SerializeToString())
        for alert in output.run.alerts:
            file.write(_as_text(alert).SerializeToString())


def _tag(table: Table, at: int, figure: str) -> str:
    """TensorBoard groups by what stands before the first slash."""
    metric, owner = table.rows[at][:2]
    remarks = f" #{metric.repeat}" * bool(metric.repeat) + f" rank {owner}" * (owner is not None)
    tag = f"{metric.quantity} {figure}/{metric.subject}{remarks}{' (part)' * table.rows[at].partial}"
    return tag.encode(errors="backslashreplace").decode()


def _scalars(table: Table, at: int) -> Iterator[tuple[str, float]]:
    """The figures cover the finite elements. A norm of NaN makes TensorBoard mark the step."""
    for column in (MEAN,) if table.rows[at].metric.quantity == "sign_agreement" else (NORM, MIN, MAX, MEAN, UNCLIPPED):
        if column == NORM and table.nonfinite[at]:
            yield _tag(table, at, "norm"), math.nan
        elif not math.isnan(figure := table.figures[at, column]):
            yield _tag(table, at, FIGURES[column]), figure


def _add_histogram(event: Any, table: Table, at: int) -> None:
    counts, figures = table.histograms[at], np.nan_to_num(table.figures[at])
    histogram = event.summary.value.add(tag=_tag(table, at, "histogram")).histo
    histogram.min, histogram.max = np.clip(figures[[MIN, MAX]], -HISTOGRAM_LIMIT, HISTOGRAM_LIMIT)
    histogram.num = counts.sum()
    histogram.sum, histogram.sum_squares = figures[MEAN] * counts.sum(), figures[NORM] ** 2
    histogram.bucket_limit.extend(_UPPER_EDGES)
    histogram.bucket.extend([0, *counts.tolist()])


def _as_text(alert: Alert) -> Any:
    event = Event(step=alert.step)
    value = event.summary.value.add(tag=f"alerts/{alert.kind}")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    # TensorBoard reads text as Markdown, but for an indented block.
    value.tensor.string_val.append(f"    {' '.join(str(alert).splitlines())}".encode(errors="backslashreplace"))
    return event
