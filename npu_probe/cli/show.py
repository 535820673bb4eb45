"""`npu-probe show`."""

from collections.abc import Iterable

import click

from npu_probe.cli.output import say
from npu_probe.errors import DumpError
from npu_probe.interop.loading import load
from npu_probe.report.listing import overview, record_details, record_line
from npu_probe.report.metrics import metric_line, step_remark
from npu_probe.storage.excerpt import Excerpt
from npu_probe.storage.merging import Tables
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.process import ProcessDump
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Record

Listing = tuple[str, int, Iterable[str]]  # a heading, the number of entries, and the entries


@click.command()
@click.argument("dump")
@click.option("--step", type=int, help="Default: the first.")
@click.option("--rank", type=int, help="Default: the first; for a monitored run, all of them merged.")
@click.option("--match", "pattern", help="Only records whose name, module or operator matches this glob.")
@click.option("--details", "-d", is_flag=True, help="Also the source line, arguments and inputs.")
@click.option("--limit", type=click.IntRange(min=0), default=50, show_default=True, help="Records to print; 0 for all.")
def show(dump: str, step: int | None, rank: int | None, pattern: str | None, details: bool, limit: int) -> None:
    """Describe DUMP, and list the records of one step."""
    run = load(dump)
    for line in overview(run):
        say(line)
    if rank is not None and rank not in run.ranks:
        raise DumpError(f"{dump} has no rank {rank}. Choose one of those above.")
    ranks = [rank] if rank is not None else run.ranks if is_monitored(run) else run.ranks[:1]
    steps = sorted({each for rank in ranks for each in run.steps_of(rank)})
    if step is not None and step not in steps:
        raise DumpError(f"{dump} has no step {step} on rank {ranks[0]}. Choose one of those above.")
    if not steps:
        return
    known = run.warnings
    listing = _metrics if is_monitored(run) else _records
    heading, count, entries = listing(run, steps[0] if step is None else step, ranks, pattern, details)
    for warning in run.warnings:
        if warning not in known:
            say(f"  warning   {warning}")
    say(f"\n{heading}: {count:,} records" + (f" match {pattern!r}" if pattern else ""))
    for _, entry in zip(range(limit or count), entries, strict=False):
        say(entry)
    if 0 < limit < count:
        say(f"... and {count - limit:,} more. Narrow them with --match, or pass --limit 0.")


def _records(run: Run, step: int, ranks: list[int], pattern: str | None, details: bool) -> Listing:
    records: Iterable[Record]
    if isinstance(process := run.process(ranks[0]), ProcessDump):
        excerpt = Excerpt(process, step, ranks[0], pattern)
        count, records = len(excerpt), excerpt.records()
    else:
        matching = [record for record in run.records(step, ranks[0]) if pattern is None or record.matches(pattern)]
        count, records = len(matching), matching
    entries = ("\n".join(record_details(record)) if details else record_line(record) for record in records)
    return f"Step {step}, rank {ranks[0]}", count, entries


def _metrics(run: Run, step: int, ranks: list[int], pattern: str | None, details: bool) -> Listing:
    heading = f"Step {step}, " + (f"rank {ranks[0]}" if len(ranks) == 1 else f"{len(ranks)} ranks merged")
    if (table := Tables(run, ranks).read(step)) is None:
        return heading, 0, []
    rows = table.matching(pattern)
    return heading + step_remark(table), len(rows), (metric_line(table, at, details) for at in rows)
