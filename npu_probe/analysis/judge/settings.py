"""Differences in what two calls were given besides tensors: scalar arguments and module attributes."""

import math
from typing import Any, NamedTuple

from npu_probe.storage.records import Record

# They say where, in which layout or by which kernel a result is computed, or which results are kept.
_INEFFECTIVE = {
    *("device", "dtype", "input_dtype", "layout", "memory_format", "non_blocking", "pin_memory", "copy", "inplace"),
    *("keepdim", "implicit", "sorted", "stable", "sparse", "sparse_grad", "unsafe", "half_to_float", "output_mask"),
    *("return_debug_mask", "compute_log_sumexp", "enable_gqa", "benchmark", "deterministic", "cudnn_enabled"),
    *("foreach", "fused", "capturable", "differentiable", "gradient_checkpointing", "async_op", "group_name"),
}
# As a module's attribute, any other string or flag may only choose a kernel. These choose a formula.
_FORMULAS = {"approximate", "padding_mode", "align_corners", "count_include_pad", "antialias", "unbiased", "amsgrad"}
# Without these, attention takes the same from its mask or its shapes.
_IMPLIED = {"is_causal"}
_ENUMS = {"reduction": ("none", "mean", "sum"), "interpolation_mode": ("bilinear", "nearest", "bicubic")}
_DEFAULT = "default"
_MASK_SIZE = 1e4
# What `torch.finfo` gives for eps and tiny: code that asks for them means the same in every dtype.
_LIMITS = {2.0**-exponent for exponent in (7, 10, 23, 52, 14, 126, 1022)}


class Setting(NamedTuple):
    name: str
    target: Any
    reference: Any

    def __str__(self) -> str:
        return f"{self.name} {self._shown(self.target)} against {self._shown(self.reference)}"

    def _shown(self, value: Any) -> str:
        names = _ENUMS.get(self.name, ())
        if type(value) is int and 0 <= value < len(names):
            return names[value]
        return f"{value:.7g}" if isinstance(value, float) else str(value)

    @property
    def change(self) -> float:
        """The relative difference of two real numbers. 0 for anything else: `dim=-1` may well mean `dim=2`."""
        a, b = self.target, self.reference
        if {type(a), type(b)} not in ({float}, {float, int}):
            return 0.0
        return float(abs(a - b) / max(abs(a), abs(b))) if math.isfinite(a - b) else 1.0

    @property
    def is_switch(self) -> bool:
        """Whether it is a string, a flag or an enum. None and a default may stand for the other run's number."""
        given = [each for each in (self.target, self.reference) if each is not None and each != _DEFAULT]
        return bool(given) and (self.name in _ENUMS or all(isinstance(each, str | bool) for each in given))


def differing_settings(target: Record, reference: Record) -> list[Setting]:
    """Those that can matter, the largest change first."""
    if target.line.arguments == reference.line.arguments:
        return []
    mine, theirs = target.arguments, reference.arguments
    is_module = target.kind == "module"
    found: list[Setting] = []
    for name in {**mine, **theirs}:
        a, b = mine.get(name, _DEFAULT), theirs.get(name, _DEFAULT)
        if (
            a == b
            or name.partition(" of group")[0] in _INEFFECTIVE
            or (is_module and not (name in mine and name in theirs))
        ):
            continue
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and any(type(x) is float for x in a):
            a, b = next(((x, y) for x, y in zip(a, b, strict=True) if x != y), (a, b))
        if not _same_meaning(a, b) and (not is_module or _can_matter(name, target, reference)):
            found.append(Setting(name, a, b))
    return sorted(found, key=lambda setting: -setting.change)


def decisive_settings(target: Record, reference: Record, least: float) -> list[Setting]:
    """Those that are evidence by themselves, however small their effect. A number must differ by more than `least`."""
    is_operator = target.line.kind == "op"
    # The dispatcher leaves out defaults only at the end, so all but the last of these may be defaults too.
    mine, theirs = target.line.arguments, reference.line.arguments
    unsure = [name for name in {**mine, **theirs} if (name in mine) != (name in theirs)][:-1]
    return [
        setting
        for setting in differing_settings(target, reference)
        if setting.change > least
        or (
            setting.is_switch
            and (setting.name not in (*_IMPLIED, *unsure) if is_operator else setting.name in _FORMULAS)
        )
    ]


def _can_matter(name: str, *calls: Record) -> bool:
    """`training` acts through dropout and running statistics, and these act only in training."""
    if name == "training":
        has_state = any(value.role == "buffer" for value in calls[0].inputs)
        return has_state or any(_is_for_training(key) and rate for c in calls for key, rate in c.arguments.items())
    is_rate = _is_for_training(name) and all(
        isinstance(rate := c.arguments[name], float | int) and rate < 1 for c in calls
    )
    return not is_rate or any(call.arguments.get("training", True) for call in calls)


def _is_for_training(name: str) -> bool:
    return name in ("p", "momentum") or "drop" in name


def _same_meaning(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        both_masks = min(abs(a), abs(b)) >= _MASK_SIZE and a * b > 0 and max(abs(a), abs(b)) >= 65504
        return (both_masks and _is_limit(max(abs(a), abs(b)))) or {a, b} <= _LIMITS or (a != a and b != b)
    return any(isinstance(each, str) and each.startswith(("<", "torch.")) for each in (a, b))


def _is_limit(size: float) -> bool:
    return size == 65504 or size > 1e38
