"""The result of `replay`, in a few lines of text."""

from collections.abc import Iterator

from npu_probe.analysis.single.replay import ReplayResult, WrongOperator
from npu_probe.analysis.verdict import format_error

_MOST_OTHERS = 4


def format_replay(result: ReplayResult) -> str:
    lines = [f"  {label:<10}{text}" for label, text in _rows(result)]
    return "\n".join([f"{result.verdict.upper()}: {_headline(result)}", *lines])


def _headline(result: ReplayResult) -> str:
    if result.culprits:
        first = result.culprits[0]
        when = f"{first.phase}, step {first.step}, rank {first.rank}"
        return f"{first.op} is wrong in {first.module or 'the top level'} ({when})"
    if not result.passed:
        return "no wrong operator was found, but not everything could be checked"
    rest = result.coverage.total - result.coverage.checked
    return "every checked call is as exact as its dtype allows" + (f"; {rest:,} not checked" if rest else "")


def _rows(result: ReplayResult) -> Iterator[tuple[str, str]]:
    if result.culprits and isinstance(result.culprits[0], WrongOperator):
        yield from _describe(result.culprits[0])
    others = result.culprits[1:]
    for other in others[:_MOST_OTHERS]:
        yield "also", f"{other.module or 'the top level'}, {other.op}: {other.detail}"
    if len(others) > _MOST_OTHERS:
        yield "also", f"{len(others) - _MOST_OTHERS} more; --json lists them all"
    yield "checked", f"{result.coverage.checked:,} of {result.coverage.total:,} calls that compute something"
    for call in result.sensitive:
        yield "sensitive", f"{call.name} amplifies errors {call.sensitivity:.3g} times"
    for label, texts in (("repro", result.repro), ("gap", result.gaps), ("note", result.notes)):
        yield from ((label, text) for text in texts)


def _describe(culprit: WrongOperator) -> Iterator[tuple[str, str]]:
    yield "source", culprit.source or "unknown"
    if culprit.code:
        yield "", f"  {culprit.code}"
    if culprit.error > culprit.allowed:
        errors = f"{format_error(culprit.error)}, where {format_error(culprit.allowed)} is allowed"
        yield "error", f"{errors} (relative L2; sensitivity {culprit.sensitivity:.3g})"
    yield "cause", culprit.detail
    if culprit.calls > 1:
        yield "repeats", f"in {culprit.calls:,} calls"
