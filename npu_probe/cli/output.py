"""Printing and exit codes that the commands share."""

import json
import re
import sys
from typing import NoReturn

import click

from npu_probe.analysis.result import Result

COULD_NOT_JUDGE = 2
_COLOURS = ("green", "red", "yellow")  # by exit code
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str, to_stderr: bool = False, colour: str | None = None) -> None:
    """Print text. Names come from the dump, so they must neither steer the terminal nor break its encoding."""
    encoding = (sys.stderr if to_stderr else sys.stdout).encoding or "utf-8"
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).encode(encoding, "backslashreplace").decode(encoding)
    click.secho(text, err=to_stderr, fg=colour, bold=colour is not None or None)


def say_verdict(result: Result, text: str) -> None:
    """Print a result's text, with the first line in the verdict's colour."""
    headline, _, rest = text.partition("\n")
    say(headline, colour=_COLOURS[_exit_code(result)])
    if rest:
        say(rest)


def finish(result: Result, text: str, as_json: bool) -> NoReturn:
    """Print a result as text or as JSON, and exit with its code."""
    if as_json:
        click.echo(json.dumps(result.as_json(), indent=2))
    else:
        say_verdict(result, text)
    sys.exit(_exit_code(result))


def _exit_code(result: Result) -> int:
    return 0 if result.passed else 1 if result.culprits else COULD_NOT_JUDGE
