"""Names an optimizer's master weights after the model's parameters that they are copies of.

An update only numbers such tensors, and each pipeline stage numbers its own from 0.
"""

import copy
from collections import defaultdict

import msgspec
import numpy as np
from numpy.typing import NDArray

from npu_probe.layouts.copies import copy_of
from npu_probe.numerics.dtypes import ROUNDOFF
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import sketch_distance, sketch_vector

_ROUNDED = 2 * ROUNDOFF["bfloat16"]
_SAME_DIRECTION = 0.999  # a cosine


def with_named_masters(records: list[Record]) -> list[Record]:
    """One rank's records. An update stays as it is unless each of its tensors is a copy of a parameter."""
    numbered = [r for r in records if r.phase == "optimizer" and any(value.path.isdigit() for value in r.outputs)]
    if not numbered:
        return records
    weights: dict[tuple[int, ...], dict[str, Content]] = defaultdict(dict)  # by shape, in the order of their use
    gradients: dict[str, NDArray[np.float64]] = {}  # the sketch of each one's shares together
    for record in records:
        for value in record.inputs if record.phase == "forward" else ():
            if value.role == "parameter" and value.name:
                weights[value.shape].setdefault(value.name, value.content)
        given = {v.path: v.name for v in record.forward.inputs if v.role == "parameter"} if record.forward else {}
        for value in record.outputs:
            if (name := given.get(value.path)) and (sketch := sketch_vector(value.content.summary)) is not None:
                gradients[name] = gradients.get(name, 0.0) + sketch
    named = {update: _renamed(update, _names(update, weights, gradients)) for update in numbered}
    return [named.get(record, record) for record in records]


def _names(
    update: Record, weights: dict[tuple[int, ...], dict[str, Content]], gradients: dict[str, NDArray[np.float64]]
) -> dict[str, str]:
    """By their values. Among equal ones, such as new norms, by their gradients, or else by their order."""
    given, names = {value.path: value for value in update.inputs}, dict[str, str]()
    taken: set[str] = set()
    for value in (value for value in update.inputs if value.path.isdigit()):
        reach = _ROUNDED * (value.norm or 0.0)
        apart = {name: sketch_distance(value.content.summary, w.summary) for name, w in weights[value.shape].items()}
        equal = [name for name, each in apart.items() if each is not None and each <= reach and name not in taken]
        if not equal:
            return {}
        gradient = given.get(f"{value.path}.grad")
        own = None if gradient is None else sketch_vector(gradient.content.summary)
        cosines = {name: _cosine(own, gradients[name]) for name in equal if own is not None and name in gradients}
        best = max(cosines, key=cosines.__getitem__, default="")
        names[value.path] = best if best and cosines[best] > _SAME_DIRECTION else equal[0]
        taken.add(names[value.path])
    return names


def _cosine(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1.0))


def _renamed(update: Record, names: dict[str, str]) -> Record:
    def moved(value: Value) -> Value:
        number, dot, rest = value.path.partition(".")
        if number not in names:
            return value
        content = value.content
        if value.role == "parameter":
            content = copy.copy(content)
            content.line = msgspec.structs.replace(content.line, name=names[number])
        return Value(names[number] + dot + rest, content, value.role, value.written)

    twin = copy_of(update)
    twin.inputs, twin.outputs = list(map(moved, update.inputs)), list(map(moved, update.outputs))
    return twin
