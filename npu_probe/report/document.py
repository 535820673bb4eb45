"""Writes the HTML report: one file that loads nothing else."""

import base64
import hashlib
import re
import shutil
import tempfile
from html import escape
from importlib import resources
from string import Template
from typing import Any, BinaryIO

import npu_probe
from npu_probe.analysis.align.view import view_of
from npu_probe.analysis.choice import Wanted, chosen
from npu_probe.analysis.comparison import Progress, carry_out, carry_out_monitored
from npu_probe.analysis.plan import Dump, make_plan
from npu_probe.analysis.result import Comparison, Culprit
from npu_probe.analysis.single.nan import find_nonfinite, intended_calls
from npu_probe.analysis.tables.files import File, output_file
from npu_probe.analysis.verdict import coverage_text, headline, logprobs_text, resolution_text
from npu_probe.collector import collector_paused
from npu_probe.interop.loading import load
from npu_probe.report import monitored
from npu_probe.report.banner import Verdict, banner, culprit_findings, nan_path, remarks
from npu_probe.report.parts import Link, Parts
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run

_SHARED = ("shared.js", "address.js")
_CALLS: tuple[str, ...] = (
    "calls.html",
    *_SHARED,
    "plot.js",
    "tree.js",
    "maps.js",
    "call.js",
    "tokens.js",
    "tables.js",
    "main.js",
)
_TRENDS: tuple[str, ...] = ("trends.html", *_SHARED, "series.js", "charts.js", "trends.js")
# Only a verdict that is known to be a pass is green.
_TONES = dict.fromkeys(("identical", "rounding", "clean", "quiet"), "good")
_TONES |= dict.fromkeys(("diverged", "nonfinite", "alert"), "bad")


def write_comparison(
    output: File, target: Dump, reference: Dump, progress: Progress | None = None, **flags: Any
) -> Comparison:
    """`flags` are those of `compare`."""
    plan = make_plan(target, reference, **flags)
    # The verdict comes first in the file and is known last, so the data waits on disk.
    with output_file(output) as file, tempfile.TemporaryFile() as data:
        if is_monitored(plan.target):
            result = carry_out_monitored(plan, progress=progress)
            view, notes = _TRENDS, monitored.write_runs(data, plan, result.culprits)
        else:
            parts = Parts(data)
            result = carry_out(plan, [parts], progress=progress)
            parts.finish(result.culprits, result=result, is_merged=plan.choice.merges)
            view, notes = _CALLS, _limits(parts, sum(map(len, plan.choice.steps.values())))
        facts = [("Paired", coverage_text(result.coverage))] if result.coverage.total else []
        if result.logprobs is not None:
            facts.append(("Logprobs", logprobs_text(result.logprobs)))
        if not result.culprits and (resolved := resolution_text(result.resolution)):
            facts.append(("May miss", resolved))
        facts += remarks(result.gaps, [*result.notes, *notes])
        runs = {"Target": plan.target, "Reference": plan.reference} | ({"Noise": plan.noise} if plan.noise else {})
        verdict = Verdict(result.verdict, headline(result), culprit_findings(result.culprits, compared=True), facts)
        _write_page(file, verdict, runs, view, data)
    return result


def write_single(output: File, dump: Dump, steps: Wanted = None, ranks: Wanted = None) -> str:
    """Returns the verdict: a monitor's first alert, or else whether a NaN or an infinity matters in the dump."""
    run = load(dump)
    view, write_data = (_TRENDS, monitored.write_run) if is_monitored(run) else (_CALLS, _write_calls)
    with output_file(output) as file, tempfile.TemporaryFile() as data:
        verdict = write_data(data, run, steps, ranks)
        _write_page(file, verdict, {"Dump": run}, view, data)
    return f"{verdict.word.upper()}: {verdict.headline}"


def _write_calls(data: BinaryIO, run: Run, steps: Wanted, ranks: Wanted) -> Verdict:
    wanted = set(chosen(run.steps, steps, "steps", "the dump"))
    shown_ranks = chosen(run.ranks, ranks, "ranks", "the dump")
    places = sorted((step, rank) for rank in shown_ranks for step in run.steps_of(rank) if step in wanted)
    found, parts = find_nonfinite(run), Parts(data)
    path = [_link_on_path(found.culprits[0], name) for name in found.path]
    needed = {*((each.step, each.rank) for each in found.culprits), *(link[:2] for link in path)}
    for step, rank in sorted({*places, *needed}):
        if (step, rank) in needed or parts.wants_more:
            with collector_paused():
                view = view_of(run, step, rank)
                origins = [each for each in found.culprits if (each.step, each.rank) == (step, rank)]
                parts.add_alone(step, rank, view.records, intended_calls(view), origins)
    parts.finish(found.culprits, path)
    if found.culprits:
        first = found.culprits[0]
        when = f"{first.phase}, step {first.step}, rank {first.rank}"
        text = f"NaN or Inf begins in {first.module or 'the top level'} ({when})"
    elif found.gaps:
        text = "no NaN or Inf was found, but not everything could be checked"
    else:
        text = "no NaN or Inf reaches a result. With no reference, nothing else was judged"
    facts = remarks(found.gaps, [*found.notes, *run.warnings, *_limits(parts, len(places))])
    return Verdict(
        found.verdict,
        text,
        culprit_findings(found.culprits, compared=False),
        facts,
        nan_path(found.path, len(found.culprits)),
    )


def _link_on_path(origin: Culprit, name: str) -> Link:
    """A call on another rank than the origin's has that rank before its name."""
    other = re.fullmatch(r"rank (\d+): (.*)", name, re.S)
    return Link(origin.step, int(other[1]), other[2]) if other else Link(origin.step, origin.rank, name)


def _limits(parts: Parts, places: int) -> list[str]:
    notes = []
    if len(parts.places) < places and not parts.wants_more:
        notes.append(f"This page shows {len(parts.places):,} of {places:,} steps. Choose others with --steps, --ranks.")
    if parts.short_of_pictures:
        notes.append("Only culprits and the first tensors are drawn. Choose fewer --steps.")
    return notes


def _write_page(file: BinaryIO, verdict: Verdict, runs: dict[str, Run], view: tuple[str, ...], data: BinaryIO) -> None:
    explorer, *scripts = map(_asset, view)
    script = "\n".join(scripts)
    fields = {
        "title": escape(f"{verdict.word.upper()}: {verdict.headline}"),
        "tone": _TONES.get(verdict.word, "unsure"),
        "style": _asset("report.css"),
        "verdict": banner(verdict),
        "explorer": explorer,
        "footer": " · ".join(
            [*(escape(_describe(*each)) for each in runs.items()), f"npu_probe {npu_probe.__version__}"]
        ),
        "script": script,
        "script_hash": f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}",
    }
    before, after = (Template(half).substitute(fields) for half in _asset("report.html").split("$data"))
    file.write(before.encode(errors="backslashreplace"))
    data.seek(0)
    shutil.copyfileobj(data, file)
    file.write(after.encode())


def _describe(role: str, run: Run) -> str:
    header = run.header()
    recorded = ["monitor"] if is_monitored(run) else [header.config.get("level"), header.config.get("task")]
    facts = [header.device, *recorded]
    return f"{role}: {run.path} ({', '.join(map(str, filter(None, facts))) or header.format})"


def _asset(name: str) -> str:
    return (resources.files("npu_probe.report") / "page" / name).read_text(encoding="utf-8")
