"""How much relative error rounding can explain in a value, by the kind of call that made it."""

import math
from collections.abc import Sequence

from npu_probe.analysis.conditioning import Operand, expected_error, share_that_jumps
from npu_probe.analysis.distance import Differences, scale
from npu_probe.analysis.drift import Drift
from npu_probe.analysis.flow import Flow
from npu_probe.analysis.op_kinds import base_name, is_transparent
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.format import REGION
from npu_probe.storage.records import Record, Value

# How many times the typical error a value may hold before it is a finding.
OP_MARGIN = 5.0
REGION_MARGIN = 8.0  # for a module or a stretch of unpaired operators, whose insides we cannot follow
ESTIMATE_MARGIN = 3.0  # over what the operators' rules give for such a stretch: they err on the high side
GENTLE_MARGIN = 4.0  # for a fused stretch of gentle operators, over the error measured just before it
GIVEN_MARGIN = 2.0  # for weights and input data, which were rounded once at most
UPDATE_MARGIN = 4.0

_KINKED_MODULES = ("ReLU", "MaxPool", "Hard", "Threshold")  # parts of class names: their gradients have steps
_NORMALISING_UPDATES = {"div", "addcdiv", "fused_adam", "fused_adamw", "sign"}


class Allowances:
    def __init__(self, dtype: str, drift: Drift, differences: Differences, compiled: bool) -> None:
        self.unit = UNITS[dtype]
        self._drift = drift
        self._differences = differences
        self._compiled = compiled

    def for_input(self, record: Record, value: Value, other: Value, flow: Flow) -> float:
        """For a value that is first compared where a call reads it."""
        if is_given(value):
            if value.role in ("parameter", "buffer"):
                return max(self._for_given(value, other), self._drift.allowance(value.name))
            if record.kind == "value":
                return max(self.for_region(record, flow), self.for_unknown_past(value.dtype, other.dtype))
            if record.parent is None and not flow.noise:
                return self._for_given(value, other)
        return self.for_region(record, flow)

    def _for_given(self, value: Value, other: Value) -> float:
        same_coarse_dtype = value.dtype == other.dtype and UNITS.get(value.dtype, 0) > UNITS["float32"]
        return self.unit * (0.25 if same_coarse_dtype else GIVEN_MARGIN)

    def for_unknown_past(self, *dtypes: str) -> float:
        """For a saved value with no recorded call behind it: it may have come through a whole deep network."""
        unit = max([self.unit, *(UNITS.get(dtype, 0.0) for dtype in dtypes)])
        return min(256 * unit, 4 * math.sqrt(unit))

    def for_region(self, record: Record, flow: Flow) -> float:
        allowed = max(REGION_MARGIN * (flow.measured + self.unit), ESTIMATE_MARGIN * (flow.noise + self.unit))
        # In half precision the usual margin is as wide as the gap between two activation functions.
        if self._compiled and not flow.rough and record.phase == "forward" and self.unit > UNITS["float32"]:
            return min(allowed, GENTLE_MARGIN * (flow.measured + self.unit))
        return allowed

    def for_module_result(self, record: Record, value: Value, other: Value, flow: Flow) -> float:
        allowed, name = self.for_region(record, flow), parameter_name(record, value)
        if name is None:
            if record.phase == "backward" and any(part in record.op for part in _KINKED_MODULES):
                allowed += OP_MARGIN / 2 * share_that_jumps(flow.measured, value.content.size)
            return allowed
        allowed *= self._cancellation(record, name, value, other)
        # `.grad` sums the parts that the parameter's modules gave, which have been judged.
        return max(allowed, GIVEN_MARGIN * self._drift.error_of(name)) if value.written else allowed

    def _cancellation(self, record: Record, name: str, value: Value, other: Value) -> float:
        """A parameter's gradient is a sum over the batch, and can be zero but for rounding."""
        norm = _size(value, other)
        if not norm:
            return 1.0
        arriving = max((scale(each.content.summary) for each in record.inputs), default=0.0)
        natural = self._drift.gradient_scale(name, 0.0 if value.written else arriving)
        if not natural and self._compiled:  # a graph does not show what arrives at each module
            natural = max(scale(each.content.summary) for each in record.outputs)
        return max(1.0, natural / norm) if len(value.shape) <= 1 else 2.0

    def for_update(self, old: tuple[Value, Value], new: tuple[Value, Value], gradient_error: float) -> float:
        """For a parameter after an optimizer's step. Each pair is the target's value and the reference's.

        An optimizer that divides by the gradient's size moves an element by a full step even if its gradient is
        mere rounding. So an error e in the gradient becomes one of about its root in the step. In a vector, whole
        parts can be like that: the keys' share of a fused attention bias has no true gradient.
        """
        size = _size(*new)
        step = max(self._distance(after, before) for after, before in zip(new, old, strict=True))
        share = UPDATE_MARGIN * math.sqrt(gradient_error) + REGION_MARGIN * self.unit
        if gradient_error and len(new[0].shape) <= 1:
            share = math.inf
        inherited = GIVEN_MARGIN * self._distance(*old)
        return GIVEN_MARGIN * self.unit + ((inherited + step * min(share, 3.0)) / size if size else 0.0)

    def _distance(self, a: Value, b: Value) -> float:
        difference = self._differences.between(a.content, b.content)
        return difference.absolute if difference and not difference.special else 0.0

    def for_operator(self, record: Record, partner: Record, expected: float, incoming: Flow) -> float:
        if record.collective is not None:
            return REGION_MARGIN * (incoming.noise + self.unit)
        return (REGION_MARGIN if REGION in (record.op, partner.op) else OP_MARGIN) * expected

    def expected(
        self, record: Record, inputs: Sequence[tuple[Value, Flow]], result: Value, other: Value, incoming: Flow
    ) -> float:
        """The typical relative error of an operator's result. `other` is what it is relative to."""
        if not incoming.noise and is_discrete(result.dtype):
            return 0.0
        if is_transparent(record):
            return max(incoming.noise, self.unit)
        in_update = record.line.phase == "optimizer" and base_name(record.op) in _NORMALISING_UPDATES
        if in_update and incoming.error and len(result.shape) == 1:
            return max(1.0, incoming.noise)  # see `for_update`
        made = self._operand(result, 0.0)
        if made.norm == 0 and result.norm is not None and incoming.noise:
            return math.inf  # exact zeros can be tiny numbers in another dtype, and then a ratio means nothing
        if not made.norm or not math.isfinite(made.norm):
            return incoming.noise + self.unit
        operands = [
            self._operand(value, flow.noise)
            for value, flow in inputs
            if value.content.summary.norm is not None and not is_discrete(value.dtype)
        ]
        expected = expected_error(record.op, operands, made) / min(made.norm, _size(result, other))
        return max(expected, incoming.noise) if len(operands) < len(inputs) else expected

    def _operand(self, value: Value, error: float) -> Operand:
        summary = value.content.summary
        largest = max(abs(summary.min or 0), abs(summary.max or 0))
        return Operand(value.content.line.shape, scale(summary), largest, min(error, 2.0) + self.unit)


def _size(value: Value, other: Value) -> float:
    """What their error is relative to."""
    return scale(other.content.summary) or scale(value.content.summary)


def is_given(value: Value) -> bool:
    """No recorded call made it or overwrote it."""
    return value.content.producer is None and value.content.replaces is None


def parameter_name(record: Record, value: Value) -> str | None:
    """If the value is the gradient of a parameter."""
    if record.line.kind != "module" or record.line.phase != "backward":
        return None
    if value.written:
        return value.path.removesuffix(".grad")
    given = record.forward.inputs if record.forward is not None else []
    return next((each.name for each in given if each.path == value.path and each.role == "parameter"), None)
