"""The result of a comparison, in a few lines of text."""

from __future__ import annotations

import html
import math
import re
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_probe.analysis.checkpoints import CheckpointComparison
    from npu_probe.analysis.result import Comparison, Coverage, Culprit, Extent, LogProbabilities, Resolution

_MOST_OTHERS, _MOST_FOLLOWED = 4, 15  # lines after the first culprit
_MOST_RANKED = 20
_MOST_RANGES = 6
_PHASES = {"forward": "forward", "backward": "backward", "optimizer": "in an update"}


def format_error(error: float) -> str:
    return "0" if error == 0 else "unbounded" if math.isinf(error) else f"{error:.1e}"


def format_result(result: Comparison) -> str:
    lines = [f"{result.verdict.upper()}: {headline(result)}"]
    kinds = _by_kind(result.culprits)
    if kinds:
        lines += _describe(kinds[0][0])
        lines += [f"  repeats   {_repeats(kinds[0], result)}"] * (len(kinds[0]) > 1)
    most = _MOST_FOLLOWED if result.followed else _MOST_OTHERS
    for culprit, *more in kinds[1 : most + 1]:
        place = _repeats([culprit, *more], result) if more else _place(culprit)
        size = f" ({culprit.phase}, {format_error(culprit.error)})" * result.followed
        lines.append(f"  also      {place}, {culprit.op}{size}: {culprit.detail}")
    if rest := sum(map(len, kinds[most + 1 :])):
        lines.append(f"  also      {rest} more; --json lists them all")
    if result.coverage.total:
        lines.append(f"  paired    {coverage_text(result.coverage)}")
    if result.logprobs is not None:
        lines.append(f"  logprobs  {logprobs_text(result.logprobs)}")
    if not result.culprits and (resolved := resolution_text(result.resolution)):
        lines.append(f"  may miss  {resolved}")
    lines += [f"  gap       {gap}" for gap in result.gaps]
    lines += [f"  note      {note}" for note in result.notes]
    return "\n".join(lines)


def format_checkpoints(result: CheckpointComparison) -> str:
    """Tensors that differ only in their layer's number share a line, with the largest error among them."""
    counts = Counter(pair.outcome for pair in result.tensors)
    found = [
        f"{counts[key]:,} {word}" for key, word in (("differs", "differing"), ("missing", "missing")) if counts[key]
    ]
    text = f"of {len(result.tensors):,} tensors, {' and '.join(found)}" if found else headline(result)
    if result.verdict == "rounding":
        text = f"the tensors differ by no more than is allowed (at most {format_error(result.largest_error)})"
    kinds: dict[tuple[str, ...], list[tuple[str, float]]] = {}
    for pair in sorted(result.tensors, key=lambda pair: -pair.error):
        names = " and ".join(dict.fromkeys(filter(None, (pair.target, pair.reference))))
        is_fine = pair.outcome in ("equal", "rounding")
        if not is_fine or pair.target != pair.reference or pair.detail:
            label = ("moved" if pair.detail else "renamed") if is_fine else pair.outcome
            kinds.setdefault((label, _without_numbers(names), pair.detail), []).append((names, pair.error))
    lines, shown = [f"{result.verdict.upper()}: {text}"], Counter[str]()
    for (label, kind, detail), members in sorted(
        kinds.items(), key=lambda each: each[0][0] not in ("differs", "missing")
    ):
        shown[label] += 1
        what = members[0][0] if len(members) == 1 else f"{kind}, {len(members):,} times"
        facts = ", ".join(filter(None, (format_error(members[0][1]) * (0 < members[0][1] < math.inf), detail)))
        lines += [f"  {label:9} {what}{': ' * bool(facts)}{facts}"] * (shown[label] <= _MOST_FOLLOWED)
    lines += [f"  {label:9} more; --json lists them all" for label, count in shown.items() if count > _MOST_FOLLOWED]
    lines += [f"  where     {where_text(each)}" for each in result.culprits[:1] if each.where]
    lines.append(f"  paired    {result.coverage.paired:,} of {result.coverage.total:,} tensors in the two checkpoints")
    return "\n".join(
        [*lines, *(f"  gap       {gap}" for gap in result.gaps), *(f"  note      {n}" for n in result.notes)]
    )


def _by_kind(culprits: list[Culprit]) -> list[list[Culprit]]:
    """Those that differ only in the numbers in their paths stand together."""
    kinds: dict[object, list[Culprit]] = {}
    for culprit in culprits:
        kinds.setdefault(
            (_without_numbers(culprit.module), culprit.op, culprit.phase, culprit.cause, culprit.source), []
        ).append(culprit)
    return list(kinds.values())


def _without_numbers(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def _repeats(culprits: list[Culprit], result: Comparison) -> str:
    pattern = _without_numbers(culprits[0].module)
    layers = len({each.module for each in result.ranking if _without_numbers(each.module) == pattern})
    is_all = len(culprits) == layers and result.followed and not result.same_bits
    return f"{pattern} in {'all ' * is_all}{len(culprits)} layers"


def format_ranking(result: Comparison) -> str:
    """The modules that add the most error."""
    if not result.ranking:
        return "No module adds any error that its edges show."
    rows = [
        f"{format_error(r.error):>9}  {r.sqnr:7.1f}  {r.phase:8}  {r.module or 'the top level'}" for r in result.ranking
    ]
    rest = [f"{len(rows) - _MOST_RANKED:,} more; --json lists them all"] * (len(rows) > _MOST_RANKED)
    return "\n".join(["own error  SQNR dB  phase     module", *rows[:_MOST_RANKED], *rest])


def format_html(result: Comparison) -> str:
    """For a notebook."""
    first, _, rest = (html.escape(each) for each in str(result).partition("\n"))
    ranking = f"<details><summary>Ranking</summary><pre>{html.escape(format_ranking(result))}</pre></details>"
    return f'<strong>{first}</strong><pre style="white-space: pre-wrap">{rest}</pre>{ranking}'


def coverage_text(coverage: Coverage) -> str:
    counts = f"{coverage.paired:,} of {coverage.total:,} calls in the two runs"
    return f"{counts}; {math.floor(coverage.fraction * 1000) / 10:g}% judged or covered"


def logprobs_text(scores: LogProbabilities) -> str:
    sizes = f"{format_error(scores.mean)} on average and {format_error(scores.max)} at most"
    return f"differ by {sizes}, over {len(scores.tokens):,} tokens"


def resolution_text(resolution: Resolution) -> str:
    """What a comparison could have missed. Empty if that is not known."""
    if not resolution.where:
        return ""
    phases = ", ".join(f"{_share(size)} {_PHASES[phase]}" for phase, size in resolution.by_phase.items())
    return f"{_share(resolution.typical)} in a typical module; at worst {phases}; weakest in {resolution.where}"


def where_text(culprit: Culprit) -> str:
    """Such as "dim 2: 61-63 of 64, in `output` [2, 8, 64, 8]". Empty if the dumps do not tell."""
    if not culprit.where:
        return ""
    sizes = ", ".join(str(each.size) if each.name.startswith("dim") else each.name for each in culprit.where)
    owner = f" of {culprit.tensor_call}" * (culprit.tensor_call != culprit.name)
    return ranges_text(culprit.where, f", in `{culprit.tensor}` [{sizes}]{owner}")


def ranges_text(where: tuple[Extent, ...], tensor: str = "") -> str:
    """Dimensions that are wrong throughout are left out."""
    text = "; ".join(f"{each.name}: {_ranges(each)} of {each.size}" for each in where if each.is_part) or "all over"
    unknown = [each.name for each in where if each.ranges is None and each.size > 1]
    return text + tensor + f"; not known along {' and '.join(unknown)}" * bool(unknown)


def _ranges(extent: Extent) -> str:
    ranges = extent.ranges or ()
    listed = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    if len(listed) > _MOST_RANGES:
        return f"{', '.join(listed[:3])}, ..., {listed[-1]} ({extent.count} in all)"
    return ", ".join(listed)


def _share(error: float) -> str:
    return "any error" if math.isinf(error) else f"{error:.0%}" if error >= 0.1 else f"{100 * error:.2g}%"


def _place(culprit: Culprit) -> str:
    return culprit.module or "the top level"


def headline(result: Comparison) -> str:
    if result.verdict == "diverged":
        first = result.culprits[0]
        return f"the runs part in {_place(first)} ({first.phase}, step {first.step}, rank {first.rank})"
    if result.verdict == "rounding":
        whose = "a module's results" if result.followed else "results"
        return f"the runs differ by no more than rounding explains ({whose} by {format_error(result.largest_error)})"
    if result.verdict == "identical":
        return "every compared value has the same bits"
    return "no difference was found, but not everything could be checked"


def _describe(culprit: Culprit) -> list[str]:
    lines = [f"  operator  {culprit.op}", f"  source    {culprit.source or 'unknown'}"]
    if culprit.code:
        lines.append(f"              {culprit.code}")
    if culprit.position is not None:
        lines.append(
            f"  token     position {culprit.position} of sequence {culprit.sequence} is the first that is wrong"
        )
    if culprit.where:
        lines.append(f"  where     {where_text(culprit)}")
    lines.append(f"  error     {format_error(culprit.input_error)} in, {format_error(culprit.error)} out (relative L2)")
    return [*lines, f"  cause     {culprit.detail}"]
