"""Whether a call made a NaN or an infinity. `npu-probe nan` and `on_nonfinite` share these rules and words."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from npu_probe.numerics.operators import base_name
from npu_probe.summary.model import Summary, has_only_statistics

_POLES = ("log", "div", "reciprocal", "rsqrt", "atanh")
# A NaN that these are given as a number is no filler. It comes from a learning rate, a scale or an `item()` gone wrong.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv")
UNMEASURED_INPUT = "unmeasured_input"  # the cause where the first call to show one may not have made it
MAY_BE_OLDER = "An input was not measured, and may have held them already."


def counts(summaries: Iterable[Summary]) -> str:
    """Their non-finite elements in words, such as "3 NaN and 1 Inf"."""
    nans = infs = 0
    is_counted = True
    for summary in summaries:
        is_counted &= not has_only_statistics(summary)
        nans, infs = nans + (summary.nan_count or 0), infs + (summary.inf_count or 0)
    return " and ".join(
        f"{count:,} {kind}" if is_counted else kind for count, kind in ((nans, "NaN"), (infs, "Inf")) if count
    )


def is_intended(op: str, inputs: Sequence[Summary], result: Summary, arguments: Iterable[Any]) -> bool:
    """Whether a non-finite result was asked for, or is a mask."""
    given = [argument for argument in arguments if isinstance(argument, float) and not math.isfinite(argument)]
    if result.nan_count:
        return any(map(math.isnan, given)) and base_name(op) not in _ARITHMETIC
    only_zeros_beside = result.min == result.max == 0
    # In float16, adding a finite mask overflows.
    adds_mask = "add" in op and any(each.masked_count and (each.max or 0) <= 0 for each in inputs)
    return bool(given) or only_zeros_beside or adds_mask or "attention" in op


def cause_of(
    op: str, inputs: Sequence[Summary], results: Sequence[Summary], dtype: str, arguments: Iterable[Any]
) -> tuple[str, str]:
    """The cause code and the sentence for a call whose results are non-finite. `inputs` are those that it read."""
    made = counts(results)
    finite = [(each.min, each.max) for each in inputs if each.min is not None and each.max is not None]
    span = f" from {min(a for a, _ in finite):.4g} to {max(b for _, b in finite):.4g}" if finite else ""
    if any(each.nan_count is None for each in inputs):
        return UNMEASURED_INPUT, f"Its result holds {made}. {MAY_BE_OLDER}"
    if any(each.nan_count for each in inputs):
        return "input", f"Its result holds {made}, and its inputs held {counts(inputs)} already."
    if any(isinstance(argument, float) and math.isnan(argument) for argument in arguments):
        return "invalid", f"It made {made} from an argument that is NaN."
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
    module: str, op: str, when: str, source: str | None, code: str, detail: str, lead: str = "NONFINITE: it begins"
) -> list[str]:
    """The lines that describe a culprit."""
    lines = [f"{lead} in {module or 'the top level'} ({when})", f"  operator  {op}"]
    lines += [f"  source    {source or 'unknown'}", *[f"              {code}"] * bool(code)]
    return [*lines, f"  cause     {detail}"]
