"""Whether a call made a NaN or an infinity. `npu-probe nan` and `on_nonfinite` share these rules and words."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from npu_probe.summary.model import Summary, has_only_statistics

_POLES = ("log", "div", "reciprocal", "rsqrt", "atanh")


def counts(summaries: Iterable[Summary]) -> str:
    nans = infs = 0
    is_counted = True
    for summary in summaries:
        is_counted &= not has_only_statistics(summary)
        nans, infs = nans + (summary.nan_count or 0), infs + (summary.inf_count or 0)
    return " and ".join(
        f"{count:,} {kind}" if is_counted else kind for count, kind in ((nans, "NaN"), (infs, "Inf")) if count
    )


def is_intended(op: str, inputs: Sequence[Summary], result: Summary, arguments: Iterable[Any]) -> bool:
    """For a result that is non-finite: whether it was asked for, or is a mask."""
    given = [argument for argument in arguments if isinstance(argument, float) and not math.isfinite(argument)]
    if result.nan_count:
        return any(map(math.isnan, given))
    only_zeros_beside = result.min == result.max == 0
    adds_mask = "add" in op and any(
        each.masked_count and (each.max or 0) <= 0 for each in inputs
    )  # float16's overflows
    return bool(given) or only_zeros_beside or adds_mask or "attention" in op


def cause_of(op: str, inputs: Sequence[Summary], results: Sequence[Summary], dtype: str) -> tuple[str, str]:
    """A stable code and a sentence, for a call that made something non-finite."""
    made = counts(results)
    finite = [(each.min, each.max) for each in inputs if each.min is not None and each.max is not None]
    span = f" from {min(a for a, _ in finite):.4g} to {max(b for _, b in finite):.4g}" if finite else ""
    if any(each.inf_count for each in inputs):
        return "infinite_input", f"It made {made} from intended infinities, as a row that is masked entirely does."
    if any(each.nan_count for each in results):
        return "invalid", f"It made {made} from finite inputs{span}."
    if any(name in op.lower() for name in _POLES) and any(a <= 0 <= b for a, b in finite):
        return "pole", f"It made {made} from finite inputs{span}, as dividing by zero or its logarithm does."
    return "overflow", f"It made {made}: the result overflows {dtype}, from finite inputs{span}."


def written_unseen(watch: str | None, result: Summary) -> str:
    return f"Just before this call, code that is no operator wrote {counts([result])} to the watched {watch!r}."


def report_lines(
    module: str, op: str, when: str, source: str | None, code: str, detail: str, verdict: str = "nonfinite"
) -> list[str]:
    lines = [f"{verdict.upper()}: it begins in {module or 'the top level'} ({when})", f"  operator  {op}"]
    lines += [f"  source    {source or 'unknown'}", *[f"              {code}"] * bool(code)]
    return [*lines, f"  cause     {detail}"]
