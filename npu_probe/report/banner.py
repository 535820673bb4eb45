"""The top of the report: the verdict and the findings. It needs no script, and all text in it is escaped here."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from npu_probe.analysis.result import Culprit
from npu_probe.analysis.verdict import format_error, where_text
from npu_probe.report.inspection import PATH_ENDS
from npu_probe.storage.format import Alert

_SHOWN_FINDINGS = _SHOWN_NOTES = 2


class Verdict(NamedTuple):
    word: str
    headline: str
    findings: list[str]  # HTML, made below
    facts: list[tuple[str, str]]
    path: str = ""  # HTML, made below


def banner(verdict: Verdict) -> str:
    word, headline, findings, facts, path = verdict
    shown, rest = findings[:_SHOWN_FINDINGS], findings[_SHOWN_FINDINGS:]
    if rest:
        shown.append(f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>")
    title = f'<span class="badge">{escape(word)}</span><h1>{escape(headline[:1].upper() + headline[1:])}</h1>'
    notes = [fact for fact in facts if fact[0] == "Note"]
    folded = notes[_SHOWN_NOTES:] if len(notes) > _SHOWN_NOTES + 1 else []
    lines = [f'<div class="bar">{title}</div>', *shown, _facts([fact for fact in facts if fact not in folded], path)]
    if folded:
        lines.append(f"<details><summary>{len(folded)} more notes</summary>{_facts(folded)}</details>")
    return "\n".join(lines)


def _facts(facts: Iterable[tuple[str, str]], first: str = "") -> str:
    listed = "".join(f"<dt>{escape(name)}</dt><dd>{_sentence(text)}</dd>" for name, text in facts)
    return f'<dl class="facts">{first}{listed}</dl>'


def remarks(gaps: Iterable[str], notes: Iterable[str]) -> list[tuple[str, str]]:
    return [*(("Gap", gap) for gap in gaps), *(("Note", note) for note in notes)]


def culprit_findings(culprits: Sequence[Culprit], compared: bool) -> list[str]:
    return [_finding(number, culprit, compared) for number, culprit in enumerate(culprits)]


def nan_path(names: Sequence[str], first_link: int) -> str:
    """The calls from the origin to where it mattered. The middle of a long path is folded, as `nan` leaves it out."""
    items = [f"<li>{_link(number, name)}</li>" for number, name in enumerate(names, first_link)]
    if len(items) > 2 * PATH_ENDS + 1:
        middle = items[PATH_ENDS:-PATH_ENDS]
        folded = f'<summary>{len(middle):,} more</summary><ol class="path">{"".join(middle)}</ol>'
        items[PATH_ENDS:-PATH_ENDS] = [f"<li><details>{folded}</details></li>"]
    return f'<dt>Path</dt><dd><ol class="path" id="path">{"".join(items)}</ol></dd>' if items else ""


def alert_finding(number: int, alert: Alert, linked: bool) -> str:
    name = f"{alert.parameter}:{alert.quantity}"
    link = _link(number, name) if linked else f"<code>{escape(name)}</code>"
    place = [alert.kind, f"step {alert.step}", f"rank {alert.rank}"]
    place += [f"{alert.others:,} more follow"] * bool(alert.others) + ["not on this page"] * (not linked)
    return (
        f'<section class="finding alert"><p class="cause">{link} {escape(alert.detail)}</p>'
        f'<p class="muted">{escape(" · ".join(place))}</p></section>'
    )


def _sentence(text: str) -> str:
    """With what stands between backticks as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _link(number: int, text: str) -> str:
    """The page's script gives it its address."""
    return f'<a class="link" data-link="{number}">{escape(text)}</a>'


def _finding(number: int, culprit: Culprit, compared: bool) -> str:
    code = f"<pre>{escape(culprit.code)}</pre>" if culprit.code else ""
    errors = (("Error in", culprit.input_error), ("Error out", culprit.error)) if compared else ()
    figures = "".join(f"<div><dt>{name}</dt><dd>{format_error(error)}</dd></div>" for name, error in errors)
    places = [("Where", where_text(culprit))] if culprit.where else []
    if culprit.position is not None:
        places.append(
            ("Token", f"position {culprit.position} of sequence {culprit.sequence} is the first that is wrong")
        )
    return (
        f'<section class="finding"><div><p class="cause">{_sentence(culprit.detail)}</p>{code}<p class="bar">'
        f'{_link(number, culprit.name)}<code class="muted">{escape(culprit.source or "")}</code></p>'
        f'{_facts(places)}</div><dl class="figures" title="Relative L2 errors">{figures}</dl></section>'
    )
