"""Chooses the records of an export, and hands them to its target."""

import os
import pkgutil
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path

from npu_probe.config.values import Numbers
from npu_probe.errors import DumpError
from npu_probe.interop.export import targets
from npu_probe.interop.export.output import Output
from npu_probe.storage.merging import Table, Tables
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record

TARGETS = sorted(each.name for each in pkgutil.iter_modules(targets.__path__))


def export_run(run: Run, target: str, folder: Path, steps: Numbers, ranks: Numbers, pattern: str | None) -> Output:
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise DumpError(f"{folder} lies inside the dump, and would be read as part of it. Choose a folder outside.")
    monitored = is_monitored(run)
    write = getattr(import_module(f"{targets.__name__}.{target}"), "write_metrics" if monitored else "write", None)
    if write is None and monitored:
        raise DumpError(f"{run.path} is a monitored run, which holds no tensors. Export it --to csv or tensorboard.")
    if write is None:
        raise DumpError(f"--to {target} is for monitored runs, and {run.path} is a capture. Export it --to csv.")
    output = Output(run, folder)
    chosen = (_metrics if monitored else _records)(run, steps, ranks, pattern)
    first = next(chosen, None)
    if first is None:
        raise DumpError(f"No record of {run.path} passes the filters. `npu-probe show` lists what it holds.")
    write(chain([first], chosen), output)
    if not output.files:
        remedy = "Record with task='tensor' or `tensors`, or export their statistics with --to csv."
        raise DumpError(next(iter(output.problems), f"The chosen records have no saved tensors. {remedy}"))
    if output.unsaved:
        output.notes[f"{output.unsaved:,} values are left out, because the dump has no tensor for them."] = None
    dump = os.fsencode(run.path).decode(errors="replace")
    warnings = [warning.encode(errors="replace").decode() for warning in run.warnings]
    about = {"complete": run.complete and not output.problems, "warnings": warnings}
    output.write_manifest(dump=dump, to=target, **about, **({"alerts": run.alerts} if monitored else {}))
    return output


def _records(run: Run, steps: Numbers, ranks: Numbers, pattern: str | None) -> Iterator[list[Record]]:
    for rank in run.ranks:
        for step in run.steps_of(rank):
            if rank in ranks and step in steps:
                records = [each for each in run.records(step, rank) if pattern is None or each.matches(pattern)]
                if records:
                    yield records


def _metrics(run: Run, steps: Numbers, ranks: Numbers, pattern: str | None) -> Iterator[tuple[Table, list[int]]]:
    for table in Tables(run, filter(ranks.__contains__, run.ranks)).each(filter(steps.__contains__, run.steps)):
        if rows := table.matching(pattern):
            yield table, rows
