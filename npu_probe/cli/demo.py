"""`npu-probe demo`."""

import shlex
import tempfile
from pathlib import Path

import click

from npu_probe.analysis.comparison import compare
from npu_probe.cli.output import say, say_result


@click.command()
@click.option("--output", "-o", type=click.Path(path_type=Path), help="Folder for the dumps. Default: a temporary one.")
def demo(output: Path | None) -> None:
    """Record a small transformer twice, once with a planted bug, and find the bug."""
    from npu_probe.demo.runs import PLANTED_BUG, record  # torch is slow to import, and other commands do without

    folder = output or Path(tempfile.mkdtemp(prefix="npu-probe-demo-"))
    target, reference = folder / "target", folder / "reference"
    say(f"Recording a small transformer twice. In the second run, {PLANTED_BUG}.\n")
    record(reference, with_bug=False)
    record(target, with_bug=True)
    say(f"$ {shlex.join(['npu-probe', 'compare', str(target), str(reference)])}")
    result = compare(target, reference)
    say_result(result)
    if not result.culprits:
        raise click.ClickException("The demo did not find its own bug. Please report this, with the output above.")
    command = ["npu-probe", "show", str(target), "--details", "--match", result.culprits[0].name]
    say(f"\nLook closer with:\n$ {shlex.join(command)}")
