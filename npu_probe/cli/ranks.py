"""`npu-probe ranks`."""

import click

from npu_probe.analysis.single.ranks import check_ranks
from npu_probe.cli.output import finish
from npu_probe.interop.loading import load
from npu_probe.report.inspection import format_inspection


@click.command()
@click.argument("dump")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Parameters that are meant to differ. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def ranks(dump: str, ignore: tuple[str, ...], as_json: bool) -> None:
    """Find where the ranks of DUMP stop agreeing.

    Exits 0 if parameters, gradients and collectives agree, 1 if they do not, and 2 if it cannot tell.
    """
    result = check_ranks(load(dump), ignore)
    *others, last = result.compared or ["nothing"]
    agreed = f"{', '.join(others)} and {last}" if others else last
    finish(result, format_inspection(result, f"the ranks agree on {agreed}"), as_json)
