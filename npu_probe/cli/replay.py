"""`npu-probe replay`."""

import contextlib
import dataclasses
import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from npu_probe.analysis.result import Culprit
from npu_probe.checking.tally import Failure, Tally
from npu_probe.cli.output import COULD_NOT_JUDGE, say
from npu_probe.errors import ConfigError, DumpError, ProbeError
from npu_probe.interop.loading import load
from npu_probe.option_values import numbers
from npu_probe.report.verdict import format_error
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.reader import Run

_ENDINGS = {"rounding": (0, "green"), "diverged": (1, "red"), "inconclusive": (COULD_NOT_JUDGE, "yellow")}
_MOST_OTHERS = 4
_MOST_REPROS = 10
_NOTHING_CHECKED = (
    'Nothing was checked. Record at level "L1" or "mix" with task="tensor", with task="check", '
    'or with tensors=["*.mlp"] for a part of the model.'
)


@click.command()
@click.argument("dump")
@click.option("--references", multiple=True, metavar="MODULE", help="A .py file or module that registers references.")
@click.option("--repro", type=click.Path(file_okay=False, path_type=Path), help="Write a script for each bad operator.")
@click.option("--steps", type=numbers, default="all", metavar="NUMBERS", help="Such as 0,4-6. By default, all.")
@click.option("--ranks", type=numbers, default="all", metavar="NUMBERS", help="Written like --steps.")
@click.option("--max-memory", type=click.FloatRange(0.5, 2**20), default=8, metavar="GIB", help="By default, 8.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def replay(
    dump: str, references: tuple[str, ...], repro: Path | None, steps: Any, ranks: Any, max_memory: float, as_json: bool
) -> None:
    """Run each operator of DUMP again in float64 on the CPU, and name those whose recorded result is wrong.

    Exits 0 if all that was checked is right, 1 if an operator is wrong, and 2 if it cannot tell.
    """
    run = load(dump)
    if run.header().format != FORMAT_NAME:
        raise DumpError(f"{run.path} is another tool's dump, which lacks arguments. Record with npu_probe.")
    chosen = [(step, rank) for rank in run.ranks if rank in ranks for step in run.steps_of(rank) if step in steps]
    if run.steps and not chosen:
        held = f"steps {run.steps[0]} to {run.steps[-1]} of ranks {run.ranks}"
        raise ConfigError(f"--steps and --ranks select nothing: {run.path} has {held}. Choose among those.")
    if repro is not None and any(repro.glob("repro_*")):
        raise ConfigError(f"{repro} holds repro scripts already. Remove them, or give another folder.")
    from npu_probe.checking import dumps
    from npu_probe.checking.references import load_references, registered

    tally, size = Tally(), int(max_memory * 2**30)
    with contextlib.redirect_stdout(sys.stderr):  # a reference may print
        for module in references:
            load_references(module)
        with dumps.bounded_memory(size):
            for step, rank in sorted(chosen):
                for record in run.records(step, rank):
                    if outcome := dumps.replay_record(record, run.header(rank).flags, size):
                        tally.add(record, outcome)
            scripts, notes = _write_repros(run, tally, repro, size) if repro else ([], [])
    seen = tally.operators | {op.rpartition(".")[0] for op in tally.operators}
    notes += [f"The reference for {name} matches no operator in the dump." for name in registered if name not in seen]
    report = _report(run, tally, scripts, notes)
    code, colour = _ENDINGS[report["verdict"]]
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        say(f"{report['verdict'].upper()}: {_headline(report)}", colour=colour)
        say("\n".join(_lines(report)))
    sys.exit(code)


def _write_repros(run: Run, tally: Tally, folder: Path, max_memory: int) -> tuple[list[str], list[str]]:
    """One for each operator. Returns the scripts, and why any is missing."""
    from npu_probe.checking.repro import write_repro

    firsts: dict[str, Failure] = {}
    for failure in tally.failures.values():
        firsts.setdefault(failure.record.op, failure)
    scripts: list[str] = []
    notes = [f"Only the first {_MOST_REPROS} operators got a repro."] if len(firsts) > _MOST_REPROS else []
    for failure in list(firsts.values())[:_MOST_REPROS]:
        step = list(run.records(failure.record.step, failure.record.rank))
        record = next(each for each in step if each.id == failure.record.id)
        stem = folder / f"repro_{len(scripts) + 1}"
        try:
            scripts.append(str(write_repro(stem, record, step, failure.outcome, run.header(record.rank), max_memory)))
        except (ProbeError, OSError, RuntimeError, MemoryError) as error:
            notes.append(f"No repro for {record.op}: {error}")
    return scripts, notes


def _culprit(failure: Failure) -> dict[str, Any]:
    record, outcome = failure.record, failure.outcome
    place = record.name, record.module, record.op, record.phase, record.step, record.rank, record.source
    culprit = Culprit(*place, outcome.error or math.inf, 0.0, outcome.cause, outcome.detail, record.code)
    more = {"allowed": outcome.allowed, "sensitivity": outcome.sensitivity, "calls": failure.calls}
    return dataclasses.asdict(culprit) | more | {"error": "inf" if outcome.error is None else outcome.error}


def _report(run: Run, tally: Tally, scripts: list[str], notes: list[str]) -> dict[str, Any]:
    gaps = tally.gaps() + [_NOTHING_CHECKED] * (not tally.checked) + ["The dump is incomplete."] * (not run.complete)
    if tally.as_on_cpu:
        notes.append(f"Less exact than the dtype allows, but so is torch's CPU kernel: {_counted(tally.as_on_cpu)}")
    return {
        "verdict": "diverged" if tally.failures else "inconclusive" if gaps else "rounding",
        "culprits": [_culprit(failure) for failure in tally.failures.values()],
        "coverage": {"total": tally.total, "checked": tally.checked},
        "unchecked": [
            {"op": op, "calls": calls, "cause": cause, "detail": detail}
            for (cause, detail), counts in tally.unchecked.items()
            for op, calls in counts.most_common()
        ],
        "sensitive": tally.sensitive(),
        "repro": scripts,
        "gaps": gaps,
        "notes": notes + run.warnings,
    }


def _counted(operators: Counter[str], most: int | None = None) -> str:
    named = [f"{op} ({calls:,})" for op, calls in operators.most_common(most)]
    return ", ".join(named) + (f" and {len(operators) - len(named)} more" if len(named) < len(operators) else "")


def _headline(report: dict[str, Any]) -> str:
    if report["culprits"]:
        first = report["culprits"][0]
        when = f"{first['phase']}, step {first['step']}, rank {first['rank']}"
        return f"{first['op']} is wrong in {first['module'] or 'the top level'} ({when})"
    if report["gaps"]:
        return "no wrong operator was found, but not everything could be checked"
    rest = report["coverage"]["total"] - report["coverage"]["checked"]
    return "every checked call is as exact as its dtype allows" + (f"; {rest:,} not checked" if rest else "")


def _lines(report: dict[str, Any]) -> list[str]:
    rows = []
    for first in report["culprits"][:1]:
        errors = f"{format_error(float(first['error']))}, where {format_error(first['allowed'])} is allowed"
        rows += [("source", first["source"] or "unknown"), *[("", f"  {first['code']}")] * bool(first["code"])]
        rows += [("error", f"{errors} (relative L2; sensitivity {first['sensitivity']:.3g})")]
        rows += [("cause", first["detail"])] + [("repeats", f"in {first['calls']:,} calls")] * (first["calls"] > 1)
    others = report["culprits"][1:]
    rows += [("also", f"{c['module'] or 'the top level'}, {c['op']}: {c['detail']}") for c in others[:_MOST_OTHERS]]
    if len(others) > _MOST_OTHERS:
        rows.append(("also", f"{len(others) - _MOST_OTHERS} more; --json lists them all"))
    rows.append(("checked", "{checked:,} of {total:,} calls that compute something".format(**report["coverage"])))
    reasons: dict[tuple[str, str], Counter[str]] = {}
    for each in report["unchecked"]:
        reasons.setdefault((each["cause"], each["detail"]), Counter())[each["op"]] = each["calls"]
    for (cause, detail), operators in reasons.items():
        rows.append(("unchecked", f"{_counted(operators, _MOST_OTHERS if cause == 'not_saved' else None)}: {detail}"))
    rows += [("sensitive", "{name} amplifies errors {sensitivity:.3g} times".format(**s)) for s in report["sensitive"]]
    rows += [(label.removesuffix("s"), text) for label in ("repro", "gaps", "notes") for text in report[label]]
    return [f"  {label:<10}{text}" for label, text in rows]
