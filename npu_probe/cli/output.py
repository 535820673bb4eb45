"""Printing and exit codes that the commands share."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import click

COULD_NOT_JUDGE = 2
_PASSES = ("identical", "rounding", "clean")
_COLOURS = ("green", "red", "yellow")  # by exit code
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str, to_stderr: bool = False, colour: str | None = None) -> None:
    """Names come from the dump, so they must neither steer the terminal nor break its encoding."""
    encoding = (sys.stderr if to_stderr else sys.stdout).encoding or "utf-8"
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).encode(encoding, "backslashreplace").decode(encoding)
    click.secho(text, err=to_stderr, fg=colour, bold=colour is not None or None)


def say_verdict(verdict: str, text: str) -> None:
    """Its first line gets the verdict's colour."""
    headline, _, rest = text.partition("\n")
    say(headline, colour=_COLOURS[_exit_code(verdict)])
    if rest:
        say(rest)


def finish(fields: Mapping[str, Any], text: str, as_json: bool) -> NoReturn:
    """The end of each command that judges."""
    if as_json:
        click.echo(json.dumps(fields, indent=2))
    else:
        say_verdict(fields["verdict"], text)
    sys.exit(_exit_code(fields["verdict"]))


def _exit_code(verdict: str) -> int:
    return 0 if verdict in _PASSES else COULD_NOT_JUDGE if verdict == "inconclusive" else 1
