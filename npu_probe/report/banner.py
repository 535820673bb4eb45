"""The top of the report: the verdict and the culprits. It needs no script, and all text in it is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape

from npu_probe.analysis.result import Culprit
from npu_probe.report.verdict import format_error

_SHOWN_CULPRITS = 2


def banner(verdict: str, headline: str, culprits: Sequence[Culprit], facts: Iterable[tuple[str, str]]) -> str:
    findings = [_finding(number, culprit, verdict == "diverged") for number, culprit in enumerate(culprits)]
    if rest := findings[_SHOWN_CULPRITS:]:
        findings[_SHOWN_CULPRITS:] = [f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>"]
    title = f'<span class="badge">{escape(verdict)}</span><h1>{escape(headline[:1].upper() + headline[1:])}</h1>'
    listed = "".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in facts)
    return "\n".join([f'<div class="bar">{title}</div>', *findings, f'<dl class="facts">{listed}</dl>'])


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
