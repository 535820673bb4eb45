"""Results that are not tensors: what a module returns, and what the user saves."""

import math
from collections.abc import Iterator
from typing import Any, cast

from npu_probe.analysis.distance import Difference
from npu_probe.analysis.flow import Finding
from npu_probe.analysis.settings import Setting
from npu_probe.storage.format import ValueLine
from npu_probe.storage.records import Content, Record, Value
from npu_probe.storage.tensors import TensorSource


def plain_results(record: Record) -> dict[str, Any]:
    return record.arguments if record.kind == "value" else record.returned


def is_opaque(record: Record) -> bool:
    """All that it gave is an object that the recorder could not look into."""
    return not record.outputs and any(map(_is_object, plain_results(record).values()))


def plain_differences(record: Record, partner: Record, input_error: float) -> Iterator[Finding]:
    """A real number has a relative error. Anything else is equal or not, like an integer tensor."""
    theirs = plain_results(partner)
    for path, result in plain_results(record).items():
        if path in theirs:
            for name, a, b in _members(path, result, theirs[path]):
                real = float in (type(a), type(b)) and {type(a), type(b)} <= {float, int}
                sides = (_stand_in(name, "float64" if real else "int64") for _ in range(2))
                finding = Finding(record, next(sides), next(sides), _difference(a, b, real), input_error)
                finding.detail = f"It gave {Setting(f'`{name}`', a, b)}."
                yield finding


def _members(path: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    """Only those that differ."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _members(f"{path}.{index}", *pair)
    elif a != b and not (a != a and b != b) and not any(_is_object(x) or _is_placement(x) for x in (a, b)):
        yield path, a, b


def _difference(a: Any, b: Any, real: bool) -> Difference:
    if not real:
        return Difference(1.0, 1.0, exact=True)
    if not math.isfinite(a - b):
        return Difference(math.inf, math.inf, exact=True, special="nonfinite")
    return Difference(abs(a - b) / abs(b or a), abs(a - b), exact=True)


def _is_object(result: Any) -> bool:
    return isinstance(result, str) and result[:1] + result[-1:] == "<>" and result[1:-1].isidentifier()


def _is_placement(result: Any) -> bool:
    return isinstance(result, str) and (result.startswith("torch.") or result.split(":")[0] in ("cpu", "cuda", "npu"))


def _stand_in(path: str, dtype: str) -> Value:
    nothing_saved = cast(TensorSource, None)
    return Value(path, Content(ValueLine(-1, (), dtype, "cpu"), nothing_saved), "activation", False)
