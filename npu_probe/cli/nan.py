"""`npu-probe nan`."""

import click

from npu_probe.analysis.single.nan import find_nonfinite
from npu_probe.cli.output import finish
from npu_probe.interop.loading import load
from npu_probe.report.inspection import format_inspection


@click.command()
@click.argument("dump")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def nan(dump: str, as_json: bool) -> None:
    """Name the first call in DUMP that made a NaN or Inf that matters.

    Exits 0 if there is none, 1 if there is one, and 2 if it cannot tell.
    """
    result = find_nonfinite(load(dump))
    finish(result, format_inspection(result, "no NaN or unintended Inf reached a result"), as_json)
