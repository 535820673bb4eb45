"""Differences in what two calls were given besides tensors: scalar arguments and module attributes."""

import math
from typing import Any, NamedTuple

from npu_probe.storage.records import Record

_PLACEMENT = {"device", "dtype", "input_dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_MASK_SIZE = 1e4
# What `torch.finfo` gives for eps and tiny: code that asks for them means the same in every dtype.
_LIMITS = {2.0**-exponent for exponent in (7, 10, 23, 52, 14, 126, 1022)}


class Setting(NamedTuple):
    name: str
    target: Any
    reference: Any

    def __str__(self) -> str:
        return f"{self.name} {_shown(self.target)} against {_shown(self.reference)}"

    @property
    def change(self) -> float:
        """The relative difference of two real numbers. 0 for anything else: `dim=-1` may well mean `dim=2`."""
        a, b = self.target, self.reference
        if {type(a), type(b)} not in ({float}, {float, int}):
            return 0.0
        return float(abs(a - b) / max(abs(a), abs(b))) if math.isfinite(a - b) else 1.0


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _same_meaning(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        both_masks = min(abs(a), abs(b)) >= _MASK_SIZE and a * b > 0 and max(abs(a), abs(b)) >= 65504
        return (both_masks and _is_limit(max(abs(a), abs(b)))) or {a, b} <= _LIMITS or (a != a and b != b)
    return any(isinstance(each, str) and each.startswith(("<", "torch.")) for each in (a, b))


def _is_limit(size: float) -> bool:
    return size == 65504 or size > 1e38


def differing_settings(target: Record, reference: Record) -> list[Setting]:
    if target.line.arguments == reference.line.arguments:
        return []
    mine, theirs = target.arguments, reference.arguments
    found: list[Setting] = []
    for name in {**mine, **theirs}:
        a, b = mine.get(name, "default"), theirs.get(name, "default")
        if a == b or name in _PLACEMENT or (target.kind == "module" and not (name in mine and name in theirs)):
            continue
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and any(type(x) is float for x in a):
            a, b = next(((x, y) for x, y in zip(a, b, strict=True) if x != y), (a, b))
        if not _same_meaning(a, b):
            found.append(Setting(name, a, b))
    return sorted(found, key=lambda setting: -setting.change)
