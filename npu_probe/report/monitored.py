"""The report of a monitored run: its data, and what its banner says."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.choice import Wanted, chosen
from npu_probe.analysis.phrases import some
from npu_probe.analysis.plan import Plan
from npu_probe.analysis.result import Culprit
from npu_probe.collector import collector_paused
from npu_probe.config import ALERTS
from npu_probe.report import trends as folding
from npu_probe.report.banner import Verdict, alert_finding, remarks
from npu_probe.report.packing import write_index, write_packed
from npu_probe.report.trends import NEVER, WHOLE, Buckets, Series, Trends
from npu_probe.storage.format import HISTOGRAM_BINS, HISTOGRAM_LIMIT
from npu_probe.storage.merging import Tables
from npu_probe.storage.metrics import Metric
from npu_probe.storage.reader import Run

MOST_ALERTS = 500


class _Mark(NamedTuple):
    """What a link in the banner selects."""

    metric: Metric
    step: int
    rank: int


class _Page:
    def __init__(self, run: Run, steps: list[int], ranks: list[int]) -> None:
        self.steps, self._has_ranks = steps, len(run.ranks) > 1
        self.positions = {step: position for position, step in enumerate(steps)}
        tables = Tables(run, ranks)
        samples = tables.each(steps[:: len(steps) // 3 + 1])
        self.buckets = Buckets(len(steps), max((len(table.layout.copies) for table in samples), default=0))
        self.target = self.fold(tables, {step: step for step in steps})
        self.rows = _rows(self.target)

    def fold(self, tables: Tables, their_steps: Mapping[int, int]) -> Trends:
        trends = Trends(self.buckets)
        with collector_paused():
            for position, step in enumerate(self.steps):
                trends.add(position, tables.read(their_steps[step]) if step in their_steps else None)
        return trends

    def locate(self, mark: _Mark) -> tuple[str, int, int] | None:
        """Quantity, row and position. An alert may be about a quantity that was not recorded."""
        for quantity in (mark.metric.quantity, *self.rows) if mark.step in self.positions else ():
            for row, (metric, owner) in enumerate(self.rows.get(quantity, ())):
                if metric == mark.metric._replace(quantity=quantity) and owner in (None, mark.rank):
                    return quantity, row, self.positions[mark.step]
        return None

    def write(
        self, file: BinaryIO, marks: Sequence[_Mark], reference: tuple[Trends, Mapping[Series, Series]] | None = None
    ) -> list[bool]:
        """Returns whether each mark is on the page. The reference comes with its series for each of the target's."""
        groups = {**self.rows, WHOLE[0].quantity: [WHOLE]}
        for number, rows in enumerate(groups.values()):
            sides = [(self.target, rows)]
            if reference is not None:
                sides.append((reference[0], [reference[1].get(row, row) for row in rows]))
            for side, (trends, theirs) in enumerate(sides):
                _write_words(file, f"planes-{number}-{side}", trends.planes(theirs))
                _write_words(file, f"histograms-{number}-{side}", trends.histograms(theirs))
        _write_words(file, "steps", np.array(self.steps, np.uint32))
        located = list(map(self.locate, marks))
        index = {
            "compared": reference is not None,
            "figures": folding.FIGURE_NAMES,
            "events": folding.EVENTS,
            "buckets": vars(self.buckets),
            "histogram": {"bins": HISTOGRAM_BINS, "end": HISTOGRAM_LIMIT},
            "quantities": [(quantity, list(map(self._label, rows))) for quantity, rows in groups.items()],
            "marks": located,
        }
        write_index(file, index)
        return [each is not None for each in located]

    def notes(self) -> list[str]:
        notes = []
        if self.buckets.width > 1:
            notes.append(
                f"Each column holds {self.buckets.width:,} recorded steps, and keeps the lowest and the highest. "
                "Zoom in with --steps."
            )
        if folding.PARTIAL in self.target.first:
            notes.append(f"Some figures are partial, as other ranks hold the rest, such as {self.first('partial')}.")
        if folding.OVERFLOW in self.target.first:
            notes.append(f"The loss scaler skipped steps that overflowed, first at {self.first('overflow')}.")
        if folding.MASKED in self.target.first:
            notes.append(f"Activations hold Inf, as masks do, such as {self.first('masked')}.")
        return notes

    def first(self, event: str) -> str:
        step, rank, metric = self.target.first[folding.EVENTS.index(event)]
        return f"{metric.name} (step {step}, rank {rank})"

    def _label(self, series: Series) -> str:
        metric, owner = series
        call = f" #{metric.repeat}" if metric.repeat else ""
        rank = f" (rank {owner})" if self._has_ranks and owner is not None else ""
        return (metric.subject or "the model") + call + rank


def write_run(file: BinaryIO, run: Run, steps: Wanted, ranks: Wanted) -> Verdict:
    """Alerts are those of the whole dump. All else is said of the chosen steps and ranks."""
    shown_ranks = chosen(run.ranks, ranks, "ranks", "the dump")
    page = _Page(run, chosen(run.steps, steps, "steps", "the dump"), shown_ranks)
    alerts = run.alerts
    listed = (alerts[:1] + sorted(alerts[1:], key=lambda alert: alert.step not in page.positions))[:MOST_ALERTS]
    marks = [_Mark(Metric(alert.parameter, alert.quantity), alert.step, alert.rank) for alert in listed]
    nonfinite = page.target.first.get(folding.NONFINITE)
    if nonfinite and not alerts:
        marks.append(_Mark(nonfinite[2], *nonfinite[:2]))
    linked = page.write(file, marks)
    findings = [alert_finding(number, alert, linked[number]) for number, alert in enumerate(listed)]

    gaps, notes = _gaps(run, page), page.notes()
    facts = [("NaN or Inf", f"The first on this page is in step {nonfinite[0]}.")] if nonfinite and alerts else []
    if len(listed) < len(alerts):
        notes.append(f"Only {len(listed):,} of {len(alerts):,} alerts are listed. Choose others with --steps.")
    if page.steps != run.steps or shown_ranks != run.ranks:
        shown = f"{len(page.steps):,} of {len(run.steps):,} steps, and rank {some(shown_ranks)}"
        notes.append(f"This page shows {shown}. The alerts are those of the whole dump.")
    facts += remarks(gaps, [*notes, *(each for each in run.warnings if not any(each in gap for gap in gaps))])
    if alerts:
        first = alerts[0]
        word, text = "alert", f"the first alert is in {first.parameter} (step {first.step}, rank {first.rank})"
    elif nonfinite:
        word, text = "nonfinite", f"no alert was raised, but there is NaN or Inf in {page.first('nonfinite')}"
    elif gaps:
        word, text = "inconclusive", "no alert was raised, but not everything was checked"
    else:
        word, text = "quiet", f"no alert was raised in {len(run.steps):,} recorded step(s)"
    return Verdict(word, text, findings, facts)


def write_runs(file: BinaryIO, plan: Plan, culprits: Sequence[Culprit]) -> list[str]:
    """Returns notes."""
    choice = plan.choice
    page = _Page(plan.target, sorted([*choice.whole_steps.pairs, *choice.whole_steps.only_target]), choice.target_ranks)
    reference = page.fold(Tables(plan.reference, choice.reference_ranks), choice.whole_steps.pairs)
    subjects = ({metric.subject for metric, _ in side.series} - {""} for side in (reference, page.target))
    theirs = {mine: name for name, mine in plan.map.names(*subjects).items()} if plan.map else {}
    partners = {
        (metric, owner): (
            metric._replace(subject=theirs.get(metric.subject, metric.subject)),
            None if owner is None else choice.ranks.get(owner, -1),
        )
        for metric, owner in page.target.series
    }
    named = {metric.name: metric for metric, _ in page.target.series}
    marks = [_Mark(named.get(each.name, NEVER[0]), each.step, each.rank) for each in culprits]
    page.write(file, marks, (reference, partners))
    notes = page.notes()
    for side, run in (("target", plan.target), ("reference", plan.reference)):
        notes += [f"The first alert of the {side} is at {alert}." for alert in run.alerts[:1]]
    return notes


def _gaps(run: Run, page: _Page) -> list[str]:
    gaps = []
    if not run.complete:
        reasons = [warning for warning in run.warnings if "incomplete" in warning] or run.warnings
        gaps.append(f"The dump is incomplete. {' '.join(reasons[:1])}")
    sections = [run.header(rank).config.get("monitor") or {} for rank in run.ranks]
    if off := [kind for kind in ALERTS if any(kind not in section.get("alerts", ()) for section in sections)]:
        gaps.append(f"These alerts were switched off: {', '.join(off)}.")
    if not page.rows:
        gaps.append("No metric was recorded.")
    if folding.UNMEASURED in page.target.first:
        gaps.append(f"Some values were not measured, such as {page.first('unmeasured')}.")
    return gaps


def _rows(trends: Trends) -> dict[str, list[Series]]:
    """By quantity. A gradient may come late or never, so the parameters set the order and have a row each."""
    found = sorted((each for each in trends.series if each not in (NEVER, WHOLE)), key=lambda each: each[0].stage)
    parameters = [metric for metric, _ in found if metric.quantity == "param"]
    subjects = dict.fromkeys(metric.subject for metric in (*parameters, *(metric for metric, _ in found)))
    order = {subject: number for number, subject in enumerate(subjects)}
    rows: dict[str, list[Series]] = defaultdict(list)
    for series in found:
        rows[series[0].quantity].append(series)
    if "grad" in rows:
        with_gradient = {metric.subject for metric, _ in rows["grad"]}
        rows["grad"] += [(Metric(p.subject, "grad"), None) for p in parameters if p.subject not in with_gradient]
    return {quantity: sorted(each, key=lambda row: order[row[0].subject]) for quantity, each in rows.items()}


def _write_words(file: BinaryIO, name: str, words: NDArray[np.uint32]) -> None:
    """All lowest bytes first, and so on: like bytes pack better together."""
    write_packed(file, name, words.astype("<u4").ravel().view(np.uint8).reshape(-1, 4).T.tobytes())
