"""What the commands that check one dump share."""

import json
import sys
from typing import NoReturn

import click

from npu_probe.analysis.inspection import Inspection
from npu_probe.cli.output import COULD_NOT_JUDGE, say
from npu_probe.report.inspection import format_inspection


def finish(result: Inspection, all_clear: str, as_json: bool) -> NoReturn:
    code, colour = (1, "red") if result.culprits else (COULD_NOT_JUDGE, "yellow") if result.gaps else (0, "green")
    if as_json:
        click.echo(json.dumps(result.as_json(), indent=2))
    else:
        headline, *rest = format_inspection(result, all_clear).split("\n")
        say(headline, colour=colour)
        for line in rest:
            say(line)
    sys.exit(code)
