"""`npu-probe compare`."""

import contextlib
import sys
from collections.abc import Iterator

import click

from npu_probe.analysis import comparison
from npu_probe.cli.output import finish


@click.command()
@click.argument("target")
@click.argument("reference")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
@click.option("--workers", type=click.IntRange(1), help="Processes that share the ranks. By default, as many as pay.")
def compare(target: str, reference: str, as_json: bool, workers: int | None) -> None:
    """Name the call at which TARGET parts from REFERENCE.

    Exits 0 if the runs are identical or differ by rounding, 1 if they diverge, and 2 if it cannot tell.
    """
    with _progress_bar() as progress:
        result = comparison.compare(target, reference, workers=workers, progress=progress)
    finish(result, as_json)


@contextlib.contextmanager
def _progress_bar() -> Iterator[comparison.Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    with click.progressbar(length=100, label="Comparing", file=sys.stderr) as bar:
        yield lambda done, total: bar.update(max(0, 100 * done // total - bar.pos))
