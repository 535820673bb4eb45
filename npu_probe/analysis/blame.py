"""Follows the dataflow of one step, and finds the calls that add more error than can be explained."""

import math
from collections.abc import Sequence

from npu_probe.analysis.conditioning import Operand, expected_error
from npu_probe.analysis.coverage import HOLDS_NO_DATA
from npu_probe.analysis.difference import Difference, Differences, scale
from npu_probe.analysis.drift import Drift
from npu_probe.analysis.flow import CLEAN, Finding, Flow, join
from npu_probe.analysis.judge import Judge
from npu_probe.analysis.op_kinds import is_gentle, is_transparent
from npu_probe.analysis.pairing import Pairing, pair_values
from npu_probe.analysis.precision import UNITS, is_discrete
from npu_probe.analysis.settings import differing_settings
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value

# How many times the typical error a value may hold before it is a finding.
OP_MARGIN = 5.0
REGION_MARGIN = 8.0  # for a module or a stretch of unpaired operators, whose insides we cannot follow
GENTLE_MARGIN = 4.0  # for a fused stretch of gentle operators, over the error measured just before it
GIVEN_MARGIN = 2.0  # for weights and input data, which were rounded once at most
FLIP_MATTERS = 0.25  # a flipped choice is reported if a root call's result moves by this much


class Blame:
    def __init__(self, pairing: Pairing, differences: Differences, dtype: str, drift: Drift, judge: Judge) -> None:
        self._judge = judge
        self.judged: set[Record] = set()
        self.all_identical = True
        self._pairing = pairing
        self._differences = differences
        self._unit = UNITS[dtype]
        self._drift = drift
        self._flows: dict[Content, Flow] = {}
        self._inside: dict[Record | None, Flow] = {None: CLEAN}  # all that a module call has been given or has made
        self._host_error = 0.0  # of numbers that went to Python, and may come back as scalar arguments
        self._unconsumed: dict[Content, Finding] = {}

    def run(self, records: Sequence[Record]) -> None:
        for record in records:
            self._open(record.parent)
            if record.kind == "module":
                self._open(record)
                self._close_module(record)
            else:
                self._judge_op(record)
        for finding in self._unconsumed.values():
            self._judge.report(finding)
        self._drift.end_step(join(self._inside.values()))

    def is_judged(self, content: Content) -> bool:
        return self._flows.get(content, CLEAN).partner is not None

    def passed(self) -> list[Content]:
        """The values that were judged, and are not downstream of anything suspect."""
        return [c for c, flow in self._flows.items() if flow.partner and not (flow.blamed or flow.suspicion)]

    def error_of(self, content: Content) -> float:
        return self._flows.get(content, CLEAN).error

    def _open(self, module: Record | None) -> None:
        """A module's record comes after its children's, but its inputs were there before them."""
        if module is not None and module not in self._inside:
            self._open(module.parent)
            self._inside[module] = CLEAN
            saved = [self._inside.get(module.forward, CLEAN)] if module.forward is not None else []
            self._inside[module] = join([*self._take_inputs(module), *saved])

    def _take_inputs(self, record: Record) -> list[Flow]:
        partner = self._pairing.sure.get(record)
        if partner is None:
            return [self._flow_of(record, value) for value in record.inputs]
        return [self._take(record, value, other) for value, other in pair_values(record.inputs, partner.inputs)]

    def _flow_of(self, record: Record, value: Value) -> Flow:
        """Without comparing it. What no recorded call made can stem from anything in the module so far."""
        content = value.content
        flow = self._flows.get(content)
        if flow is not None:
            return flow
        if value.status in (fmt.UNINITIALISED, fmt.UNVERIFIED):
            return Flow(garbage=True)
        if value.status == fmt.DESTINATION or (value.role in ("parameter", "buffer") and content.producer is None):
            return CLEAN
        surroundings = self._inside.get(record.parent, CLEAN)._replace(measured=math.inf)
        if record.parent is None and record.forward is not None:
            surroundings = join([surroundings, self._inside.get(record.forward, CLEAN)])
        return (
            join([surroundings, self._drift.flow()]) if content.line.carried or record.parent is None else surroundings
        )

    def _take(self, record: Record, value: Value, other: Value | None) -> Flow:
        """Judge an input, unless it has been judged as the result of an earlier call."""
        flow = self._flow_of(record, value)
        if other is None:
            return flow
        if flow.partner is other.content:
            return self._at_boundary(record, value, flow)
        difference = self._compare(value, other)
        if difference is None or (difference.special == "shape" and value.status in HOLDS_NO_DATA):
            return flow
        given = value.content.producer is None and value.content.replaces is None
        if given and value.role in ("parameter", "buffer"):
            allowed = max(self._given_allowance(value, other), self._drift.allowance(value.name))
        elif given and record.parent is None and not flow.noise and record.kind != "value":
            allowed = self._given_allowance(value, other)
        else:
            allowed = self._region_allowance(record, flow)
        finding = Finding(record, value, other, difference, flow.noise, at_input=True)
        rewired = flow.partner is not None  # it was fine as another value: the two runs may just be in another order
        settled = self._judge.settle(
            finding, flow, allowed, sure=given and self._results_differ(record), harmless=given
        )
        if not rewired:
            self._flows[value.content] = settled
            self._drift.observe(value.name, settled)
        return self._at_boundary(record, value, settled)

    def _region_allowance(self, record: Record, flow: Flow) -> float:
        """In half precision the usual margin is as wide as the gap between two activation functions."""
        allowed = REGION_MARGIN * (flow.noise + self._unit)
        if self._pairing.compiled and record.phase == "forward" and self._unit > UNITS["float32"]:
            return min(allowed, GENTLE_MARGIN * (flow.measured + self._unit))
        return allowed

    def _given_allowance(self, value: Value, other: Value) -> float:
        same_coarse_dtype = value.dtype == other.dtype and UNITS.get(value.dtype, 0) > UNITS["float32"]
        return self._unit * (0.25 if same_coarse_dtype else GIVEN_MARGIN)

    def _results_differ(self, record: Record) -> bool:
        """An input that differs is no culprit if the call ignores it, as it does a workspace."""
        pairs = pair_values(record.outputs, self._pairing.sure[record].outputs)
        found = [other and self._differences.between(value.content, other.content) for value, other in pairs]
        return not found or not all(difference and difference.identical for difference in found)

    def _at_boundary(self, record: Record, value: Value, flow: Flow) -> Flow:
        """Inside a module the two runs may take different ways. At its edge, they must agree."""
        suspicion = flow.suspicion
        if suspicion is not None and (record.kind == "module" or _scope(record) != _scope(suspicion.record)):
            self._judge.report(suspicion)
            flow = self._flows[value.content] = flow._replace(noise=flow.error, suspicion=None, blamed=True)
        is_root = record.kind == "module" and record.parent is None and record.phase == "forward"
        if (
            flow.flip is not None
            and is_root
            and (flow.error > FLIP_MATTERS or (flow.error and is_discrete(value.dtype)))
        ):
            self._judge.report(flow.flip)
            flow = self._flows[value.content] = flow._replace(flip=None, blamed=True)
        return flow

    def _judge_op(self, record: Record) -> None:
        flows = self._take_inputs(record)
        incoming = join(flows)
        if self._unconsumed:
            for value in record.inputs:
                self._unconsumed.pop(value.content, None)
        if not record.outputs and record.line.returned:
            self._host_error = max(self._host_error, 1.0 if incoming.blamed else incoming.error)
        partner = self._pairing.sure.get(record)
        operands = [
            self._operand(value, flow.noise)
            for value, flow in zip(record.inputs, flows, strict=True)
            if value.content.summary.norm is not None and not is_discrete(value.dtype)
        ]
        compared = partner is not None and len(record.outputs) == len(partner.outputs)
        for value, other in pair_values(record.outputs, partner.outputs if partner else []):
            difference = self._compare(value, other) if other else None
            expected = self._expected(
                record, operands, value, incoming, wanted=difference is None or bool(difference.error)
            )
            if value.status in (fmt.UNINITIALISED, fmt.UNVERIFIED) and not difference:
                flow = Flow(garbage=True)
            elif other is None or difference is None:
                flow = incoming._replace(error=max(incoming.error, expected), noise=expected)
                flow = flow if is_gentle(record) else flow._replace(measured=math.inf)
                compared &= value.status in (*HOLDS_NO_DATA, fmt.DEFERRED)
            else:
                finding = Finding(record, value, other, difference, incoming.error)
                is_region = partner is not None and fmt.REGION in (record.op, partner.op)
                allowed = (REGION_MARGIN if is_region else OP_MARGIN) * expected
                if not difference.identical and self._has_other_setting(record, incoming):
                    finding.cause, allowed = "argument", -1.0
                elif record.collective is not None:
                    finding.cause, allowed = "collective", REGION_MARGIN * (incoming.noise + self._unit)
                flow = self._judge.settle(finding, incoming, allowed, sure=incoming.suspicion is None)
            self._flows[value.content] = flow
            if flow.suspicion is not None and flow.partner is not None and record.parent is None:
                self._unconsumed[value.content] = flow.suspicion
            self._spread(record, value, flow)
        if compared:
            self.judged.add(record)

    def _expected(self, record: Record, operands: list[Operand], result: Value, incoming: Flow, wanted: bool) -> float:
        """The typical relative error of an operator's result."""
        if not wanted or is_transparent(record):
            return max(incoming.noise, self._unit)
        made = self._operand(result, 0.0)
        if not made.norm or not math.isfinite(made.norm):
            # Exact zeros can become tiny numbers in another dtype, and then the relative error means nothing.
            return (
                math.inf
                if made.norm == 0 and result.norm is not None and incoming.noise
                else incoming.noise + self._unit
            )
        expected = expected_error(record.op, operands, made) / made.norm
        return max(expected, incoming.noise) if len(operands) < len(record.inputs) else expected

    def _operand(self, value: Value, error: float) -> Operand:
        summary = value.content.summary
        largest = max(abs(summary.min or 0), abs(summary.max or 0))
        return Operand(value.shape, scale(summary), largest, min(error, 2.0) + self._unit)

    def _close_module(self, record: Record) -> None:
        partner = self._pairing.sure.get(record)
        inside = self._inside[record]._replace(measured=math.inf)
        compared = partner is not None and bool(record.outputs) == bool(partner.outputs)
        for value, other in pair_values(record.outputs, partner.outputs if partner else []):
            flow = self._flows.get(value.content, inside)
            difference = self._compare(value, other) if other else None
            if other is None or difference is None:
                compared &= other is not None and value.status in HOLDS_NO_DATA
            else:
                if flow.partner is not other.content:
                    finding = Finding(record, value, other, difference, flow.noise)
                    allowed = self._region_allowance(record, flow) * self._cancellation(record, value)
                    if (
                        not difference.identical
                        and record not in self._pairing.even
                        and self._has_other_setting(record, flow)
                    ):
                        finding.cause, allowed = "attribute", -1.0
                    flow = self._judge.settle(finding, flow, allowed, sure=flow.suspicion is None)
            self._flows[value.content] = flow
            flow = self._at_boundary(record, value, flow) if difference else flow
            self._spread(record, value, flow)
        if compared:
            self.judged.add(record)

    def _cancellation(self, record: Record, value: Value) -> float:
        """A parameter's gradient is a sum over the batch, and can be zero but for rounding."""
        name = _parameter_name(record, value)
        norm = scale(value.content.summary)
        if name is None or not norm:
            return 1.0
        arriving = max((scale(each.content.summary) for each in record.inputs), default=0.0)
        natural = self._drift.gradient_scale(name, 0.0 if value.written else arriving)
        if not natural and self._pairing.compiled:  # a graph does not show what arrives at each module
            natural = max(scale(each.content.summary) for each in record.outputs)
        return max(1.0, natural / norm) if len(value.shape) <= 1 else 2.0

    def _spread(self, record: Record, value: Value, flow: Flow) -> None:
        name = _parameter_name(record, value)
        if name is not None:
            self._drift.observe(name, flow)
            flow = flow._replace(error=0.0, noise=0.0)  # nothing in this pass is computed from it
        self._inside[record.parent] = join([self._inside[record.parent], flow._replace(suspicion=None)])

    def _has_other_setting(self, record: Record, incoming: Flow) -> bool:
        """A different number is evidence by itself, however small its effect on this input."""
        settings = differing_settings(record, self._pairing.sure[record])
        least = REGION_MARGIN * (self._host_error + min(self._unit, 2.0**-10))
        return bool(settings) and settings[0].change > least and not (incoming.flip or incoming.suspicion)

    def _compare(self, value: Value, other: Value) -> Difference | None:
        difference = self._differences.between(value.content, other.content)
        self.all_identical &= difference is None or difference.identical or (value.status in HOLDS_NO_DATA)
        return difference


def _scope(record: Record) -> tuple[str, int | None, str]:
    return record.module, record.call, record.phase


def _parameter_name(record: Record, value: Value) -> str | None:
    """If the value is the gradient of a parameter."""
    if record.kind != "module" or record.phase != "backward":
        return None
    if value.written:
        return value.path.removesuffix(".grad")
    given = record.forward.inputs if record.forward is not None else []
    return next((each.name for each in given if each.path == value.path and each.role == "parameter"), None)
