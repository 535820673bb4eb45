"""`npu-probe show`."""

import click

from npu_probe.cli.output import say
from npu_probe.errors import DumpError
from npu_probe.interop.loading import load
from npu_probe.report.listing import overview, record_details, record_line


@click.command()
@click.argument("dump")
@click.option("--step", type=int, help="Default: the first.")
@click.option("--rank", type=int, help="Default: the first.")
@click.option("--match", "pattern", help="Only records whose name, module or operator matches this glob.")
@click.option("--details", "-d", is_flag=True, help="Also the source line, arguments and inputs.")
@click.option("--limit", type=click.IntRange(min=0), default=50, show_default=True, help="Records to print; 0 for all.")
def show(dump: str, step: int | None, rank: int | None, pattern: str | None, details: bool, limit: int) -> None:
    """Describe DUMP, and list the records of one step."""
    run = load(dump)
    for line in overview(run):
        say(line)
    rank = run.ranks[0] if rank is None else rank
    if rank not in run.ranks:
        raise DumpError(f"{dump} has no rank {rank}. Choose one of those above.")
    steps = run.steps_of(rank)
    if step is not None and step not in steps:
        raise DumpError(f"{dump} has no step {step} on rank {rank}. Choose one of those above.")
    if not steps:
        return
    step = steps[0] if step is None else step
    known = run.warnings
    records = [record for record in run.records(step, rank) if pattern is None or record.matches(pattern)]
    for warning in run.warnings:
        if warning not in known:
            say(f"  warning   {warning}")
    say(f"\nStep {step}, rank {rank}: {len(records):,} records" + (f" match {pattern!r}" if pattern else ""))
    for record in records[: limit or None]:
        say("\n".join(record_details(record)) if details else record_line(record))
    if 0 < limit < len(records):
        say(f"... and {len(records) - limit:,} more. Narrow them with --match, or pass --limit 0.")
