"""Recognises a lone downcast: one run has narrowed a value that the other keeps wide, and that is all that is wrong.

Positions, timesteps and frequencies are large, or multiply what is, so that one rounding moves an angle far. The judge
excuses none of that. This only finds the cast to name.
"""

import math

from npu_probe.analysis.distance import largest
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.explain.places import jumps
from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.analysis.thresholds import RESIZED
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.numerics.operators import casts, is_built_in
from npu_probe.storage.records import Record, Value

_Cast = tuple[Record, str]  # the call to name, and a sentence
_LEAST_ANGLE = 0.1  # by which a cast inside a module must be able to move a value, to be taken for the reason


def lone_downcast(facts: Facts, finding: Finding) -> _Cast | None:
    record, distance = finding.record, finding.distance
    maker = record.parent if finding.at_input or record.kind == "op" else record
    if finding.evidence not in (Evidence.ERROR, Evidence.CHOICE) or distance.special or distance.resize > RESIZED:
        return None
    if maker is None or maker.kind != "module" or maker.phase != "forward" or maker not in facts.pairs:
        return None
    if any(not is_built_in(op.op) and jumps(facts, op, finding) for op in facts.own_operators(maker)):
        return None
    off = distance.absolute / math.sqrt(finding.values[0].content.size)  # in a typical element
    for a, b in facts.pairs[maker].inputs:
        if a and b and _unit(a) != _unit(b) and (found := _given_narrow(facts, finding, maker, a, b, off)):
            return found
    for op in facts.own_operators(maker):
        if casts(op.op) and op not in facts.pairs and op.inputs and op.outputs:
            wide, narrow = op.inputs[0], op.outputs[0]
            is_input = wide.content in facts.passed and len(wide.shape) <= 2
            moves = _unit(narrow) > _unit(wide) and _unit(narrow) * largest(wide.content.summary) > max(
                off, _LEAST_ANGLE
            )
            if is_input and moves and narrow.content is not finding.values[0].content:
                what = f"It narrows a value to {narrow.dtype} that the reference keeps wide"
                return op, f"{what}, and the operators after it amplify that rounding."
    return None


def _given_narrow(facts: Facts, finding: Finding, maker: Record, a: Value, b: Value, off: float) -> _Cast | None:
    """If this input of the module, which has two dtypes, is rounded by enough to leave elements `off`."""
    narrow, wide = sorted((a, b), key=_unit, reverse=True)
    rounded = _unit(narrow) * largest(wide.content.summary)
    what = f"is {a.dtype} against {b.dtype}, and {maker.module or 'the model'} amplifies that rounding."
    if a.role == "buffer" and not a.written:
        reach = max((largest(v.content.summary) for v in maker.inputs if v.role == "activation"), default=0.0)
        multiplies_positions = rounded * reach > off and any(is_discrete(v.dtype) for v in maker.inputs)
        if multiplies_positions or finding.evidence is Evidence.CHOICE:
            return maker, f"The buffer {a.name or a.path} {what}"
    if (
        a.role != "activation"
        or rounded <= off
        or any(v.role == "parameter" and len(v.shape) > 1 for v in maker.inputs)
    ):
        return None
    outer = facts.pairs[maker.parent].inputs if maker.parent in facts.pairs else []
    was_wide = any(x and y and x.fingerprint == y.fingerprint == wide.fingerprint for x, y in outer)
    if not (was_wide or (maker.parent is None and len(a.shape) < 2)):
        return None
    cast = facts.operators.get(a.producer or "")
    record = cast if cast and casts(cast.op) else maker.parent or maker
    return record, f"It narrows a value that the other run keeps wide: `{a.path}` {what}"


def _unit(value: Value) -> float:
    return UNITS.get(value.dtype, 0.0)
