"""`npu-probe compare`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from npu_probe.analysis import comparison
from npu_probe.analysis.verdict import format_ranking
from npu_probe.cli.output import finish

_FLAGS = (
    click.option("--noise", metavar="RUN", help="A second healthy run, as the measure of normal variation."),
    click.option("--map", metavar="FILE", help="JSON, TOML or YAML: the target's module paths to the reference's."),
    click.option("--exact", is_flag=True, help="Demand equal bits."),
    click.option("--rtol", type=float, help="The error that a call or weight may add, in place of the dtype's."),
    click.option(
        "--accept", metavar="GLOB", multiple=True, help="Modules whose differences are noted, and not blamed."
    ),
    click.option("--steps", "--step", "steps", metavar="LIST", help="Only these, such as 0,4-6."),
    click.option("--ranks", "--rank", "ranks", metavar="LIST", help="Only these."),
    click.option("--reference-steps", metavar="LIST", help="The reference's, if they differ. They pair in order."),
    click.option("--reference-ranks", metavar="LIST", help="The reference's, if they differ. They pair in order."),
)


def comparison_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


@click.command()
@click.argument("target")
@click.argument("reference")
@comparison_flags
@click.option("--csv", metavar="FILE", help="Write a table with a row for each value.")
@click.option("--xlsx", metavar="FILE", help="Write that table as an Excel workbook.")
@click.option("--write-map", metavar="FILE", help="Write the pairs of modules with other names, to edit for --map.")
@click.option("--ranking", is_flag=True, help="Also list the modules by the error that they add.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
@click.option("--workers", type=click.IntRange(1), help="Processes that share the ranks. By default, as many as pay.")
def compare(target: str, reference: str, as_json: bool, ranking: bool, **flags: Any) -> None:
    """Name the call at which TARGET parts from REFERENCE, or the tensors in which two checkpoints differ.

    Exits 0 if the runs are identical or differ by rounding, 1 if they diverge, and 2 if it cannot tell.
    """
    with progress_bar() as progress:
        result = comparison.compare(target, reference, progress=progress, **flags)
    finish(result, f"{result}\n\n{format_ranking(result)}" if ranking else str(result), as_json)


@contextlib.contextmanager
def progress_bar() -> Iterator[comparison.Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    with click.progressbar(length=100, label="Comparing", file=sys.stderr) as bar:
        yield lambda done, total: bar.update(max(0, 100 * done // total - bar.pos))
