"""`npu-probe demo`."""

import shlex
import tempfile
from pathlib import Path

import click

from npu_probe.analysis.verdict import format_result
from npu_probe.cli.output import say, say_verdict
from npu_probe.report.document import write_comparison


@click.command()
@click.option("--output", "-o", type=click.Path(path_type=Path), help="Folder to write to. Default: a temporary one.")
def demo(output: Path | None) -> None:
    """Record a small transformer in bf16 with a planted bug and in fp32, find the bug and write the report."""
    from npu_probe.demo.runs import PLANTED_BUG, record  # it imports torch, which other commands do without

    folder = output or Path(tempfile.mkdtemp(prefix="npu-probe-demo-"))
    target, reference = folder / "target", folder / "reference"
    say(f"Recording a small transformer in bf16, and in fp32 following that. In the first run, {PLANTED_BUG}.\n")
    record(target, reference)
    say(f"$ {shlex.join(['npu-probe', 'compare', str(target), str(reference)])}")
    result = write_comparison(folder / "report.html", target, reference)
    say_verdict(result, format_result(result))
    if not result.culprits:
        raise click.ClickException("The demo did not find its own bug. Please report this, with the output above.")
    say(f"\nOpen the report in a browser: {folder / 'report.html'}")
