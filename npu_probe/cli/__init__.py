"""The `npu-probe` command. Each subcommand has a file of its own."""

from typing import Any

import click

import npu_probe
from npu_probe.cli.compare import compare
from npu_probe.cli.demo import demo
from npu_probe.cli.output import COULD_NOT_JUDGE, say
from npu_probe.cli.show import show
from npu_probe.errors import ProbeError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (ProbeError, OSError) as error:
            say(f"Error: {error}", to_stderr=True)
            ctx.exit(COULD_NOT_JUDGE)


@click.group(cls=_Commands, commands=[compare, demo, show], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(npu_probe.__version__, prog_name="npu-probe")
def main() -> None:
    """Find the PyTorch module or operator that gives wrong numbers."""
