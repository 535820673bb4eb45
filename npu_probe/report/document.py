"""Writes the HTML report: one file that loads nothing else."""

import base64
import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template
from typing import Any, BinaryIO, NamedTuple

import npu_probe
from npu_probe.analysis.choice import Wanted, chosen
from npu_probe.analysis.comparison import Progress, carry_out
from npu_probe.analysis.nonfinite import find_nonfinite
from npu_probe.analysis.plan import Dump, make_plan
from npu_probe.analysis.result import Culprit, Result
from npu_probe.analysis.tables import File, output_file
from npu_probe.collector import collector_paused
from npu_probe.interop.loading import load
from npu_probe.report import parts as limits
from npu_probe.report.banner import banner
from npu_probe.report.parts import Parts
from npu_probe.report.verdict import coverage_text, headline
from npu_probe.storage.reader import Run

_SCRIPTS = ("shared.js", "plot.js", "tree.js", "call.js", "main.js")
_TONES = {"diverged": "bad", "nonfinite": "bad", "inconclusive": "unsure"}


class _Verdict(NamedTuple):
    word: str
    headline: str
    culprits: Sequence[Culprit]
    facts: list[tuple[str, str]]


def write_comparison(
    output: File, target: Dump, reference: Dump, progress: Progress | None = None, **flags: Any
) -> Result:
    """`flags` are those of `compare`."""
    plan = make_plan(target, reference, **flags)
    # The verdict comes first in the file and is known last, so the data waits on disk.
    with output_file(output) as file, tempfile.TemporaryFile() as data:
        parts = Parts(data)
        result = carry_out(plan, [parts], progress=progress)
        parts.finish(result.culprits, compared=True)
        facts = [("Paired", coverage_text(result.coverage))] if result.coverage.total else []
        facts += _remarks(result.gaps, result.notes, parts, sum(map(len, plan.choice.steps.values())))
        runs = {"Target": plan.target, "Reference": plan.reference} | ({"Noise": plan.noise} if plan.noise else {})
        _write_page(file, _Verdict(result.verdict, headline(result), result.culprits, facts), runs, data)
    return result


def write_single(output: File, dump: Dump, steps: Wanted = None, ranks: Wanted = None) -> str:
    """Returns the verdict, which says only whether a NaN or an infinity matters anywhere in the dump."""
    run = load(dump)
    wanted = set(chosen(run.steps, steps, "steps", "the dump"))
    shown_ranks = chosen(run.ranks, ranks, "ranks", "the dump")
    places = sorted((step, rank) for rank in shown_ranks for step in run.steps_of(rank) if step in wanted)
    with output_file(output) as file, tempfile.TemporaryFile() as data:
        found, parts = find_nonfinite(run), Parts(data)
        for step, rank in sorted({*places, *((each.step, each.rank) for each in found.culprits)}):
            origins = {each.name for each in found.culprits if (each.step, each.rank) == (step, rank)}
            if origins or parts.wants_more:
                with collector_paused():
                    parts.add_alone(step, rank, run.records(step, rank), origins)
        parts.finish(found.culprits, compared=False)
        if found.culprits:
            first = found.culprits[0]
            when = f"{first.phase}, step {first.step}, rank {first.rank}"
            text = f"NaN or Inf begins in {first.module or 'the top level'} ({when})"
        elif found.gaps:
            text = "no NaN or Inf was found, but not everything could be checked"
        else:
            text = "no NaN or Inf reaches a result. With no reference, nothing else was judged"
        facts = _remarks(found.gaps, [*found.notes, *run.warnings], parts, len(places))
        _write_page(file, _Verdict(found.verdict, text, found.culprits, facts), {"Dump": run}, data)
    return f"{found.verdict.upper()}: {text}"


def _remarks(gaps: list[str], notes: list[str], parts: Parts, places: int) -> list[tuple[str, str]]:
    notes = list(notes)
    if len(parts.places) < places and not parts.wants_more:
        notes.append(f"This page shows {len(parts.places):,} of {places:,} steps. Choose others with --steps, --ranks.")
    if parts.short_of_pictures:
        notes.append(f"Only culprits and the first {limits.MOST_PICTURES:,} tensors are drawn. Choose fewer --steps.")
    return [*(("Gap", gap) for gap in gaps), *(("Note", note) for note in notes)]


def _write_page(file: BinaryIO, verdict: _Verdict, runs: dict[str, Run], data: BinaryIO) -> None:
    script = "\n".join(map(_asset, _SCRIPTS))
    fields = {
        "title": escape(f"{verdict.word.upper()}: {verdict.headline}"),
        "tone": _TONES.get(verdict.word, "good"),
        "style": _asset("report.css"),
        "verdict": banner(*verdict),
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
    facts = [header.device, header.config.get("level"), header.config.get("task")]
    return f"{role}: {run.path} ({', '.join(map(str, filter(None, facts))) or header.format})"


def _asset(name: str) -> str:
    return (resources.files("npu_probe.report") / "page" / name).read_text(encoding="utf-8")
