"""The `npu-probe` command. Each subcommand has a file of its own."""

import traceback
from typing import Any

import click

import npu_probe
from npu_probe.attach.startup import stand_down
from npu_probe.cli.compare import compare
from npu_probe.cli.demo import demo
from npu_probe.cli.doctor import doctor
from npu_probe.cli.output import COULD_NOT_JUDGE, say
from npu_probe.cli.run import run
from npu_probe.cli.show import show
from npu_probe.errors import ProbeError

_INTERRUPTED = 130


class _Commands(click.Group):
    """Python and click exit with 1 on a crash and on Ctrl-C, which a script would take for a finding."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
            raise  # click handles these, and ends quietly under `| head`
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except (ProbeError, OSError) as error:
            say(f"Error: {error}", to_stderr=True)
            ctx.exit(COULD_NOT_JUDGE)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            say(
                f"Error: unexpected {type(error).__name__} at {place.filename}:{place.lineno}: {error}. "
                "Either a dump was altered, or this is a bug in npu_probe: please report it.",
                to_stderr=True,
            )
            ctx.exit(COULD_NOT_JUDGE)


@click.group(
    cls=_Commands, commands=[compare, demo, doctor, run, show], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(npu_probe.__version__, prog_name="npu-probe")
@click.pass_context
def main(context: click.Context) -> None:
    """Find the PyTorch module or operator that gives wrong numbers."""
    context.obj = stand_down()
