"""values.csv: a row of statistics for each input and output of each record, or for each metric."""

import contextlib
import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator

from npu_probe.interop.export.output import MetricSteps, Output, Steps, uses_in
from npu_probe.storage.metrics import FIGURES, INFS, NANS

_OF_RECORD = ("rank", "step", "name", "kind", "phase", "module", "op", "source")
_OF_VALUE = (
    *("path", "role", "dtype", "shape", "min", "max", "mean", "norm", "nan_count", "inf_count", "fingerprint"),
    *("producer", "status", "reason"),
)
_OF_METRIC = ("step", "rank", "name", "parameter", "quantity", "module", "dtype", "shape", "elements")


@contextlib.contextmanager
def _table(output: Output, *columns: str) -> Iterator[Callable[[Iterable[object]], object]]:
    with io.TextIOWrapper(output.create("values.csv"), "utf-8", "backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow(columns)
        yield table.writerow


def write(steps: Steps, output: Output) -> None:
    with _table(output, *_OF_RECORD, "side", *_OF_VALUE) as write_row:
        for records in steps:
            for record, side, value in uses_in(records):
                cells = [*(getattr(record, n) for n in _OF_RECORD), side, *(getattr(value, n) for n in _OF_VALUE)]
                write_row(map(as_plain_text, cells))


def write_metrics(steps: MetricSteps, output: Output) -> None:
    with _table(output, *_OF_METRIC, *FIGURES, "loss_scale", "skipped", "histogram") as write_row:
        for table, chosen in steps:
            for at in chosen:
                row, metric = table.rows[at], table.rows[at].metric
                names = map(as_plain_text, (metric.name, metric.subject, metric.quantity, metric.module, row.dtype))
                figures = [
                    None if math.isnan(figure) else int(figure) if column in (NANS, INFS) else figure
                    for column, figure in enumerate(table.figures[at].tolist())
                ]
                histogram = table.histograms[at].tolist() if at in table.histograms else None
                about = table.loss_scale, int(table.skipped), histogram
                write_row([table.step, row.owner, *names, list(row.shape), row.size, *figures, *about])


def as_plain_text(item: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(item, tuple):
        return list(item)
    if isinstance(item, str) and (item.lstrip().startswith(("=", "+", "-", "@")) or item.startswith(("\t", "\r", "'"))):
        return f"'{item}"
    return item
