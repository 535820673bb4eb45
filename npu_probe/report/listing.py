"""A dump as text: an overview, and a line for each record."""

import itertools
from collections.abc import Iterator
from typing import Any

from npu_probe.config.values import Numbers
from npu_probe.numerics.nonfinite import counts
from npu_probe.report.metrics import alert_lines
from npu_probe.report.watches import describe_change, watch_lines
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record, Value


def overview(run: Run) -> Iterator[str]:
    header = run.header()
    yield f"{run.path}: {'complete' if run.complete else 'INCOMPLETE'}"
    if header.format == FORMAT_NAME:
        yield f"  recorded  {_how(header.config)}, {header.started}"
        yield f"  on        {header.device}, torch {header.versions.get('torch')}"
    else:
        yield f"  format    {header.format}"
    yield f"  ranks     {_ranges(run.ranks)}"
    yield f"  steps     {_ranges(run.steps)}"
    for warning in run.warnings:
        yield f"  warning   {warning}"
    if is_monitored(run):
        yield from alert_lines(run)
    yield from watch_lines(run)


def _how(config: dict[str, Any]) -> str:
    if (monitor := config.get("monitor")) is None:
        return f"level {config.get('level')}, task {config.get('task')}"
    return f"by the monitor ({', '.join(monitor.get('quantities', ()))}), interval {monitor.get('interval')}"


def record_line(record: Record) -> str:
    if record.change is not None:
        return f"{record.name}  {describe_change(record)}"
    if record.kind == "value" and not record.outputs:
        return f"{record.name}  {', '.join(map(repr, record.arguments.values()))}"
    results = "; ".join(map(_brief, record.outputs[:2])) + ("; ..." if len(record.outputs) > 2 else "")
    return f"{record.name}  {results}".rstrip()


def record_details(record: Record) -> Iterator[str]:
    yield record.name + "".join(f" [{flag}]" for flag in record.flags)
    if record.source:
        yield f"  source    {record.source}  {record.code}"
    if record.line.arguments:
        yield f"  given     {', '.join(f'{name}={value!r}' for name, value in record.arguments.items())}"
    for value in record.inputs:
        origin = f"from {value.producer}" if value.producer else value.name or ""
        yield f"  in        {value.path}: {_full(value)}  {origin}".rstrip()
    for value in record.outputs:
        yield f"  out       {value.path}: {_full(value)}"


def _brief(value: Value) -> str:
    facts = value.status if value.norm is None else f"norm {value.norm:.5g}"
    return f"{value.dtype}{list(value.shape)} {', '.join(filter(None, (facts, counts([value.content.summary]))))}"


def _full(value: Value) -> str:
    statistics = {"min": value.min, "max": value.max, "mean": value.mean}
    parts = [_brief(value), *(f"{name} {number:.5g}" for name, number in statistics.items() if number is not None)]
    return ", ".join(parts + ["saved"] * value.content.saved) + (f" ({value.reason})" if value.reason else "")


def _ranges(numbers: list[int]) -> str:
    if len(numbers) > 3 and (gaps := {b - a for a, b in itertools.pairwise(numbers)}) != {1} and len(gaps) == 1:
        return f"{numbers[0]}, {numbers[1]}, ... {numbers[-1]}"
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number, number))
    return str(Numbers(tuple(ranges))) if ranges else "none"
