"""The result of a comparison, in a few lines of text."""

import math

from npu_probe.analysis.result import Comparison, Coverage, Culprit, Resolution

_MOST_OTHERS = 4
_PHASES = {"forward": "forward", "backward": "backward", "optimizer": "in an update"}


def format_error(error: float) -> str:
    return "0" if error == 0 else "unbounded" if math.isinf(error) else f"{error:.1e}"


def format_result(result: Comparison) -> str:
    lines = [f"{result.verdict.upper()}: {headline(result)}"]
    if result.culprits:
        lines += _describe(result.culprits[0])
    others = result.culprits[1:]
    lines += [f"  also      {_place(culprit)}, {culprit.op}: {culprit.detail}" for culprit in others[:_MOST_OTHERS]]
    if len(others) > _MOST_OTHERS:
        lines.append(f"  also      {len(others) - _MOST_OTHERS} more; --json lists them all")
    if result.coverage.total:
        lines.append(f"  paired    {coverage_text(result.coverage)}")
    if not result.culprits and (resolved := resolution_text(result.resolution)):
        lines.append(f"  may miss  {resolved}")
    lines += [f"  gap       {gap}" for gap in result.gaps]
    lines += [f"  note      {note}" for note in result.notes]
    return "\n".join(lines)


def coverage_text(coverage: Coverage) -> str:
    counts = f"{coverage.paired:,} of {coverage.total:,} calls in the two runs"
    return f"{counts}; {math.floor(coverage.fraction * 1000) / 10:g}% judged or covered"


def resolution_text(resolution: Resolution) -> str:
    """What a comparison could have missed. Empty if that is not known."""
    if not resolution.where:
        return ""
    phases = ", ".join(f"{_share(size)} {_PHASES[phase]}" for phase, size in resolution.by_phase.items())
    return f"{_share(resolution.typical)} in a typical module; at worst {phases}; weakest in {resolution.where}"


def _share(error: float) -> str:
    return "any error" if math.isinf(error) else f"{error:.0%}" if error >= 0.1 else f"{100 * error:.2g}%"


def _place(culprit: Culprit) -> str:
    return culprit.module or "the top level"


def headline(result: Comparison) -> str:
    if result.verdict == "diverged":
        first = result.culprits[0]
        return f"the runs part in {_place(first)} ({first.phase}, step {first.step}, rank {first.rank})"
    if result.verdict == "rounding":
        return f"the runs differ by no more than rounding explains (results by {format_error(result.largest_error)})"
    if result.verdict == "identical":
        return "every compared value has the same bits"
    return "no difference was found, but not everything could be checked"


def _describe(culprit: Culprit) -> list[str]:
    lines = [f"  operator  {culprit.op}", f"  source    {culprit.source or 'unknown'}"]
    if culprit.code:
        lines.append(f"              {culprit.code}")
    lines.append(f"  error     {format_error(culprit.input_error)} in, {format_error(culprit.error)} out (relative L2)")
    return [*lines, f"  cause     {culprit.detail}"]
