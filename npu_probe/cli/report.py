"""`npu-probe report`."""

from typing import Any

import click

from npu_probe.analysis.verdict import format_result
from npu_probe.cli.compare import comparison_flags, progress_bar
from npu_probe.cli.output import say, say_verdict
from npu_probe.report.document import write_comparison, write_single


@click.command()
@click.argument("dump")
@click.argument("reference", required=False)
@click.option("--output", "-o", default="report.html", show_default=True, metavar="FILE", help="The page to write.")
@comparison_flags
def report(dump: str, reference: str | None, output: str, steps: str | None, ranks: str | None, **flags: Any) -> None:
    """Write one HTML file that shows where DUMP parts from REFERENCE, or DUMP alone.

    A monitored run gets its alerts, a heat map and trend lines.

    Exits 0 once the file is written, whatever the verdict.
    """
    if reference is not None:
        with progress_bar() as progress:
            result = write_comparison(output, dump, reference, progress, steps=steps, ranks=ranks, **flags)
        say_verdict(result, format_result(result))
    elif given := [name for name, value in flags.items() if value]:
        raise click.UsageError(f"--{given[0].replace('_', '-')} needs a REFERENCE.")
    else:
        say(write_single(output, dump, steps, ranks))
    say(f"Wrote {output}")
