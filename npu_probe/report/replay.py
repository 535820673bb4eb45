"""The result of `replay`, as an object for JSON and as text."""

import dataclasses
import math
from collections import Counter
from typing import Any

from npu_probe.analysis.single.inspection import culprit_at
from npu_probe.checking.tally import Failure, Tally
from npu_probe.report.verdict import format_error
from npu_probe.storage.reader import Run

_MOST_OTHERS = 4
_NOTHING_CHECKED = (
    'Nothing was checked. Record at level "L1" or "mix" with task="tensor", with task="check", '
    'or with tensors=["*.mlp"] for a part of the model.'
)


def _culprit(failure: Failure) -> dict[str, Any]:
    record, outcome = failure.record, failure.outcome
    culprit = culprit_at(record, outcome.cause, outcome.detail, outcome.error or math.inf)
    more = {"allowed": outcome.allowed, "sensitivity": outcome.sensitivity, "calls": failure.calls}
    return dataclasses.asdict(culprit) | more | {"error": "inf" if outcome.error is None else outcome.error}


def replay_report(run: Run, tally: Tally, scripts: list[str], notes: list[str]) -> dict[str, Any]:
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


def format_replay(report: dict[str, Any]) -> str:
    return "\n".join([f"{report['verdict'].upper()}: {_headline(report)}", *_lines(report)])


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
