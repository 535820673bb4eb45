"""`npu-probe align-trace`."""

import click

from npu_probe.cli.output import say
from npu_probe.trace.align import align_file


@click.command("align-trace")
@click.argument("trace")
@click.option("--output", "-o", metavar="FILE", help="Default: <name>.aligned.json, beside TRACE.")
@click.option("--merge-gap", type=float, default=0.0, help="Extra room where a stream continues another.")
def align_trace(trace: str, output: str | None, merge_gap: float) -> None:
    """Align TRACE, a file from NPUGraph.debug_dump, for a trace viewer."""
    alignment = align_file(trace, output, merge_gap)
    for message in alignment.warnings:
        say(f"Warning: {message}", to_stderr=True)
    say(f"Wrote {alignment.output}: {alignment.tasks} tasks, {alignment.streams} streams, {alignment.arrows} arrows.")
