"""Compares results that are not tensors: what a module returns, and what the user saves."""

import math
from collections.abc import Iterator
from typing import Any

from npu_probe.analysis.calls import is_object, plain_results
from npu_probe.analysis.distance import Distance, Special
from npu_probe.analysis.judge.settings import Setting
from npu_probe.storage.records import Record


def plain_differences(record: Record, partner: Record) -> Iterator[tuple[str, Distance, bool]]:
    """For each that differs: a sentence, the distance, and whether it is a real number. Others are equal or not."""
    theirs = plain_results(partner)
    for path, result in plain_results(record).items():
        if path in theirs:
            for name, a, b in _members(path, result, theirs[path]):
                is_real = float in (type(a), type(b)) and {type(a), type(b)} <= {float, int}
                distance = _distance(a, b) if is_real else Distance(1.0, 1.0, 1.0, exact=True)
                yield f"It gave {Setting(f'`{name}`', a, b)}.", distance, is_real


def _members(path: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    """Only those that differ."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _members(f"{path}.{index}", *pair)
    elif a != b and not (a != a and b != b) and not any(is_object(x) or _is_placement(x) for x in (a, b)):
        yield path, a, b


def _distance(a: float, b: float) -> Distance:
    if not math.isfinite(a - b):
        return Distance(math.inf, exact=True, special=Special.NONFINITE)
    return Distance(abs(a - b), abs(a), abs(b), exact=True)


def _is_placement(result: Any) -> bool:
    return isinstance(result, str) and (result.startswith("torch.") or result.split(":")[0] in ("cpu", "cuda", "npu"))
