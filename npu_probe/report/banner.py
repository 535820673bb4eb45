"""The top of the report: the verdict and the findings. It needs no script, and all text in it is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from npu_probe.analysis.result import Culprit
from npu_probe.analysis.verdict import format_error
from npu_probe.storage.format import Alert

_SHOWN_FINDINGS = 2


class Verdict(NamedTuple):
    word: str
    headline: str
    findings: list[str]  # HTML, made below
    facts: list[tuple[str, str]]


def banner(verdict: Verdict) -> str:
    word, headline, findings, facts = verdict
    shown, rest = findings[:_SHOWN_FINDINGS], findings[_SHOWN_FINDINGS:]
    if rest:
        shown.append(f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>")
    title = f'<span class="badge">{escape(word)}</span><h1>{escape(headline[:1].upper() + headline[1:])}</h1>'
    listed = "".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in facts)
    return "\n".join([f'<div class="bar">{title}</div>', *shown, f'<dl class="facts">{listed}</dl>'])


def remarks(gaps: Iterable[str], notes: Iterable[str]) -> list[tuple[str, str]]:
    return [*(("Gap", gap) for gap in gaps), *(("Note", note) for note in notes)]


def culprit_findings(culprits: Sequence[Culprit], compared: bool) -> list[str]:
    return [_finding(number, culprit, compared) for number, culprit in enumerate(culprits)]


def alert_finding(number: int, alert: Alert, linked: bool) -> str:
    name = escape(f"{alert.parameter}:{alert.quantity}")
    link = f'<button class="link" data-culprit="{number}">{name}</button>' if linked else f"<code>{name}</code>"
    place = [alert.kind, f"step {alert.step}", f"rank {alert.rank}"]
    place += [f"{alert.others:,} more follow"] * bool(alert.others) + ["not on this page"] * (not linked)
    return (
        f'<section class="finding alert"><p class="cause">{link} {escape(alert.detail)}</p>'
        f'<p class="muted">{escape(" · ".join(place))}</p></section>'
    )


def _finding(number: int, culprit: Culprit, compared: bool) -> str:
    code = f"<pre>{escape(culprit.code)}</pre>" if culprit.code else ""
    errors = (("Error in", culprit.input_error), ("Error out", culprit.error)) if compared else ()
    figures = "".join(f"<div><dt>{name}</dt><dd>{format_error(error)}</dd></div>" for name, error in errors)
    return (
        f'<section class="finding"><div><p class="cause">{escape(culprit.detail)}</p>{code}<p class="bar">'
        f'<button class="link" data-culprit="{number}">{escape(culprit.name)}</button>'
        f'<code class="muted">{escape(culprit.source or "")}</code></p></div>'
        f'<dl class="figures" title="Relative L2 errors">{figures}</dl></section>'
    )
