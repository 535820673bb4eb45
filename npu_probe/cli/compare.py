"""`npu-probe compare`."""

import click

from npu_probe.analysis import comparison
from npu_probe.cli.output import finish


@click.command()
@click.argument("target")
@click.argument("reference")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def compare(target: str, reference: str, as_json: bool) -> None:
    """Name the call at which TARGET parts from REFERENCE.

    Exits 0 if the runs are identical or differ by rounding, 1 if they diverge, and 2 if it cannot tell.
    """
    finish(comparison.compare(target, reference), as_json)
