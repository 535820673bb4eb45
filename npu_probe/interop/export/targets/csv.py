"""values.csv: a row of statistics for each input and output of each record."""

import csv
import io

from npu_probe.interop.export.output import Output, Steps, uses_in

_OF_RECORD = ("rank", "step", "name", "kind", "phase", "module", "op", "source")
_OF_VALUE = (
    *("path", "role", "dtype", "shape", "min", "max", "mean", "norm", "nan_count", "inf_count", "fingerprint"),
    *("producer", "status", "reason"),
)


def write(steps: Steps, output: Output) -> None:
    with io.TextIOWrapper(output.create("values.csv"), "utf-8", "backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow([*_OF_RECORD, "side", *_OF_VALUE])
        for records in steps:
            for record, side, value in uses_in(records):
                cells = [*(getattr(record, n) for n in _OF_RECORD), side, *(getattr(value, n) for n in _OF_VALUE)]
                table.writerow(map(as_plain_text, cells))


def as_plain_text(item: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(item, tuple):
        return list(item)
    if isinstance(item, str) and (item.lstrip().startswith(("=", "+", "-", "@")) or item.startswith(("\t", "\r", "'"))):
        return f"'{item}"
    return item
