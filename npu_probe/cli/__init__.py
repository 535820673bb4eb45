"""The `npu-probe` command. Each subcommand has a file of its own."""

import pkgutil
import traceback
from importlib import import_module
from typing import Any

import click

import npu_probe
from npu_probe.attach.startup import stand_down
from npu_probe.cli.output import COULD_NOT_JUDGE, say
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
            if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "torch":
                say(
                    f"Error: this use of `{ctx.invoked_subcommand}` needs PyTorch. Run: pip install torch",
                    to_stderr=True,
                )
                ctx.exit(COULD_NOT_JUDGE)
            place = traceback.extract_tb(error.__traceback__)[-1]
            say(
                f"Error: unexpected {type(error).__name__} at {place.filename}:{place.lineno}: {error}. "
                "Either a dump was altered, or this is a bug in npu_probe: please report it.",
                to_stderr=True,
            )
            ctx.exit(COULD_NOT_JUDGE)


def _commands() -> list[click.Command]:
    """Each module here that has a function of its own name."""
    found = (vars(import_module(f"{__name__}.{m.name}")).get(m.name) for m in pkgutil.iter_modules(__path__))
    return [command for command in found if isinstance(command, click.Command)]


@click.group(cls=_Commands, commands=_commands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(npu_probe.__version__, prog_name="npu-probe")
@click.pass_context
def main(context: click.Context) -> None:
    """Find the PyTorch module or operator that gives wrong numbers."""
    context.obj = stand_down()
