"""`npu-probe export`."""

import os
import sys
from pathlib import Path

import click

from npu_probe.cli.output import COULD_NOT_JUDGE, say
from npu_probe.config.values import Numbers, numbers
from npu_probe.interop.export.exporting import TARGETS, export_run
from npu_probe.interop.export.output import MANIFEST
from npu_probe.interop.loading import load


def _numbers(context: click.Context, option: click.Parameter, text: str) -> Numbers:
    try:
        return numbers(text)
    except ValueError:
        raise click.BadParameter("Give numbers from 0 up, or rising ranges, such as 0,4-6.") from None


@click.command()
@click.argument("dump")
@click.option("--to", "target", type=click.Choice(TARGETS), required=True)
@click.option("--output", "-o", "folder", metavar="DIR", required=True, help="A new or empty folder.")
@click.option("--steps", "--step", default="all", callback=_numbers, help="Such as 0,4-6. Default: all.")
@click.option("--ranks", "--rank", default="all", callback=_numbers, help="Such as 0,4-6. Default: all.")
@click.option("--match", "pattern", help="Only records whose name, module or operator matches this glob.")
def export(dump: str, target: str, folder: str, steps: Numbers, ranks: Numbers, pattern: str | None) -> None:
    """Write the tensors of DUMP, or their statistics, as files for other tools.

    Exits 2 if nothing could be written, or if a tensor's file was damaged.
    """
    run = load(dump)
    output = export_run(run, target, Path(os.path.expanduser(folder)), steps, ranks, pattern)
    say(f"Wrote {output.files:,} files to {output.folder}, {MANIFEST} among them.")
    for note in output.notes:
        say(f"  note      {note}")
    for warning in dict.fromkeys([*run.warnings, *output.problems]):
        say(f"  warning   {warning}")
    if output.problems:
        sys.exit(COULD_NOT_JUDGE)
