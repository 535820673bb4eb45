"""Printing and exit codes that the commands share."""

import json
import re
import sys
from typing import NoReturn

import click

from npu_probe.analysis.result import Result
from npu_probe.report.verdict import format_result

COULD_NOT_JUDGE = 2
_EXIT_CODES = {"diverged": 1, "inconclusive": COULD_NOT_JUDGE}
_COLOURS = {"diverged": "red", "inconclusive": "yellow"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str, to_stderr: bool = False, colour: str | None = None) -> None:
    """Names come from the dump, so they must neither steer the terminal nor break its encoding."""
    encoding = (sys.stderr if to_stderr else sys.stdout).encoding or "utf-8"
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).encode(encoding, "backslashreplace").decode(encoding)
    click.secho(text, err=to_stderr, fg=colour, bold=colour is not None or None)


def say_result(result: Result) -> None:
    headline, _, rest = format_result(result).partition("\n")
    say(headline, colour=_COLOURS.get(result.verdict, "green"))
    if rest:
        say(rest)


def finish(result: Result, as_json: bool) -> NoReturn:
    if as_json:
        click.echo(json.dumps(result.as_json(), indent=2))
    else:
        say_result(result)
    sys.exit(_EXIT_CODES.get(result.verdict, 0))
