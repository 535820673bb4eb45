"""Follows the dataflow of one step, and carries each value's error to the calls that read it."""

import math
from collections.abc import Sequence

from npu_probe.analysis.align.stages import is_stage
from npu_probe.analysis.allowance import REGION_MARGIN, Allowances, is_given, parameter_name
from npu_probe.analysis.coverage import HOLDS_NO_DATA
from npu_probe.analysis.distance import Difference, Differences
from npu_probe.analysis.drift import Drift
from npu_probe.analysis.flow import CLEAN, Finding, Flow, join
from npu_probe.analysis.judge import NOTHING, Judge
from npu_probe.analysis.last_views import other_windows
from npu_probe.analysis.op_kinds import inputs_read, is_gentle
from npu_probe.analysis.pairing import Pairing, pair_values
from npu_probe.analysis.plain_values import is_opaque, plain_differences, plain_results
from npu_probe.analysis.settings import differing_settings
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value

_UNWRITTEN = (fmt.UNINITIALISED, fmt.UNVERIFIED)


class Blame:
    """The walk. `Allowances` says how much error is normal, and `Judge` what becomes of the rest."""

    def __init__(
        self,
        pairing: Pairing,
        differences: Differences,
        dtype: str,
        drift: Drift,
        judge: Judge,
        blind: dict[Content, float],
    ) -> None:
        self.judged: set[Record] = set()
        self.all_identical = True
        self._pairing = pairing
        self._differences = differences
        self._drift = drift
        self._judge = judge
        self._blind = blind  # masks whose results are partly arbitrary
        self._allow = Allowances(dtype, drift, differences, pairing.compiled)
        self._flows: dict[Content, Flow] = {}
        self._inside: dict[Record | None, Flow] = {None: CLEAN}  # all that a module call has been given or has made
        self._activations = CLEAN  # all that forward calls have made
        self._host_error = 0.0  # of numbers that went to Python, and may come back as scalar arguments
        self._unconsumed: dict[Content, Finding] = {}  # suspicions that no module's boundary will check

    def run(self, records: Sequence[Record]) -> None:
        for record in records:
            self._open(record.parent)
            if record.line.kind == "module":
                self._open(record)
                self._close_module(record)
            elif record.line.kind == "value":
                self._check_saved(record)
            else:
                self._check_operator(record)
        for finding in self._unconsumed.values():
            self._judge.report(finding)
        for finding in other_windows(records, self._pairing.sure | self._pairing.likely):
            self.all_identical = False
            if not (self._inside[None].blamed or self._inside[None].flip):
                self._judge.report(finding)
        self._drift.end_step(join(self._inside.values()), self._activations)

    def is_judged(self, content: Content) -> bool:
        return self._flows.get(content, CLEAN).partner is not None

    def passed(self) -> list[Content]:
        """The values that were judged, and are not downstream of anything suspect."""
        return [c for c, flow in self._flows.items() if flow.partner and not (flow.blamed or flow.suspicion)]

    def error_of(self, content: Content) -> float:
        return self._flows.get(content, CLEAN).error

    # Inputs

    def _open(self, module: Record | None) -> None:
        """A module's record comes after its children's, but its inputs were there before them."""
        if module is not None and module not in self._inside:
            self._open(module.parent)
            self._inside[module] = CLEAN
            saved = [self._inside.get(module.forward, CLEAN)] if module.forward is not None else []
            self._inside[module] = join([*(flow for _, flow in self._take_inputs(module)), *saved])

    def _take_inputs(self, record: Record) -> list[tuple[Value, Flow]]:
        partner = self._pairing.sure.get(record)
        pairs = pair_values(inputs_read(record), inputs_read(partner) if partner else [])
        inputs = [(value, self._take(record, value, other)) for value, other in pairs]
        return (
            [(value, _at_least(flow, self._blind.get(value.content, 0.0))) for value, flow in inputs]
            if self._blind
            else inputs
        )

    def _take(self, record: Record, value: Value, other: Value | None) -> Flow:
        """Judge an input, unless it has been judged as the result of an earlier call."""
        flow = self._flows.get(value.content) or self._inherited(record, value)
        if other is None:
            return flow
        if flow.partner is other.content:
            return self._at_boundary(record, value, flow)
        difference = self._compare(record, value, other)
        if difference is None or (difference.special == "shape" and value.status in HOLDS_NO_DATA):
            return flow
        given = is_given(value)
        settled = self._judge.settle(
            Finding(record, value, other, difference, flow.noise, at_input=True),
            flow,
            self._allow.for_input(record, value, other, flow),
            sure=given and not difference.identical and self._results_differ(record),
            harmless=given,
        )
        if flow.partner is None:  # else it was fine as another value: the two runs may just be in another order
            self._flows[value.content] = settled
            self._drift.observe(value.name, settled)
        return self._at_boundary(record, value, settled)

    def _inherited(self, record: Record, value: Value) -> Flow:
        """What no recorded call made can stem from anything in the module so far."""
        content = value.content
        if value.status in _UNWRITTEN:
            return Flow(garbage=True)
        if value.status == fmt.DESTINATION or (value.role in ("parameter", "buffer") and content.producer is None):
            return CLEAN
        sources = [self._inside.get(record.parent, CLEAN)._replace(rough=True)]
        if record.parent is None and record.forward is not None:
            sources.append(self._inside.get(record.forward, CLEAN))
        if record.parent is None or content.line.carried:
            is_state = content.line.carried or value.role == "gradient" or record.phase == "optimizer"
            sources.append(self._drift.flow(is_state))
        if content.replaces is not None and value.role == "gradient":  # clipped or unscaled by unrecorded code
            sources.append(self._flows.get(content.replaces, CLEAN))
        return join(sources)

    def _results_differ(self, record: Record) -> bool:
        """An input that differs is no culprit if the call ignores it, as it does a workspace."""
        pairs = pair_values(record.outputs, self._pairing.sure[record].outputs)
        found = [other and self._differences.between(value.content, other.content) for value, other in pairs]
        return not found or not all(difference and difference.identical for difference in found)

    def _at_boundary(self, record: Record, value: Value, flow: Flow) -> Flow:
        if flow.suspicion is not None or flow.flip is not None:
            flow = self._flows[value.content] = self._judge.at_boundary(record, value, flow)
        return flow

    # Results

    def _check_operator(self, record: Record) -> None:
        inputs = self._take_inputs(record)
        incoming = join(flow for _, flow in inputs)
        if self._unconsumed:
            for value in record.inputs:
                self._unconsumed.pop(value.content, None)
        if not record.outputs and record.line.returned:
            self._host_error = max(self._host_error, 1.0 if incoming.blamed else incoming.error)
        partner = self._pairing.sure.get(record)
        compared = partner is not None and len(record.outputs) == len(partner.outputs)
        for value, other in pair_values(record.outputs, partner.outputs if partner else []):
            difference = self._compare(record, value, other) if other and not _is_scratch(record, value) else None
            if partner and other and difference:
                finding = Finding(record, value, other, difference, incoming.error)
                allowed = self._operator_allowance(finding, partner, inputs, incoming)
                flow = self._judge.settle(finding, incoming, allowed, sure=incoming.suspicion is None)
                if flow.suspicion is not None and record.parent is None:
                    self._unconsumed[value.content] = flow.suspicion
            elif value.status in _UNWRITTEN:
                flow = Flow(garbage=True)
            else:
                flow = self._estimate(record, inputs, value, incoming)
                compared &= value.status in (*HOLDS_NO_DATA, fmt.DEFERRED)
            self._flows[value.content] = flow
            self._spread(record, value, flow)
        if compared:
            self.judged.add(record)

    def _operator_allowance(
        self, finding: Finding, partner: Record, inputs: list[tuple[Value, Flow]], incoming: Flow
    ) -> float:
        record, expected = finding.record, max(incoming.noise, self._allow.unit)
        if not finding.difference.identical:
            if self._has_other_setting(record, incoming):
                finding.cause = "argument"
                return NOTHING
            finding.cause = "collective" if record.collective is not None else None
            expected = self._allow.expected(record, inputs, finding.value, finding.reference, incoming)
        return self._allow.for_operator(record, partner, expected, incoming)

    def _estimate(self, record: Record, inputs: list[tuple[Value, Flow]], result: Value, incoming: Flow) -> Flow:
        """For a result that cannot be compared."""
        expected = self._allow.expected(record, inputs, result, result, incoming)
        if expected == math.inf:  # all zeros, as in an additive mask
            expected = incoming.noise
        rough = incoming.rough or not is_gentle(record)
        return incoming._replace(error=max(incoming.error, expected), noise=expected, rough=rough)

    def _close_module(self, record: Record) -> None:
        partner = self._pairing.sure.get(record)
        inside = self._inside[record]._replace(rough=True)
        compared = partner is not None and bool(record.outputs) == bool(partner.outputs)
        compared &= bool(record.outputs) or not is_stage(record)  # no operator showed what it made
        updates = self._update_allowances(record, partner) if partner and record.phase == "optimizer" else {}
        for value, other in pair_values(record.outputs, partner.outputs if partner else []):
            flow = self._flows.get(value.content, inside)
            difference = self._compare(record, value, other) if other else None
            if partner and other and difference:
                finding = Finding(record, value, other, difference, flow.noise)
                if flow.partner is not other.content:
                    allowed = updates.get(value) or self._allow.for_module_result(record, value, other, flow)
                    flow = self._settle_module_result(finding, flow, allowed)
                else:
                    self._judge.recall(finding, flow)
                flow = self._at_boundary(record, value, flow)
            else:
                compared &= other is not None and value.status in HOLDS_NO_DATA
            self._flows[value.content] = flow
            self._spread(record, value, flow)
        if partner and record.line.returned:
            compared &= self._check_plain(record, partner, inside, self._allow.for_region(record, inside))
        if compared:
            self.judged.add(record)

    def _settle_module_result(self, finding: Finding, flow: Flow, allowed: float) -> Flow:
        record = finding.record
        hidden_inside = record not in self._pairing.even
        if hidden_inside and not finding.difference.identical and self._has_other_setting(record, flow):
            finding.cause, allowed = "attribute", NOTHING
        return self._judge.settle(finding, flow, allowed, sure=flow.suspicion is None)

    def _update_allowances(self, record: Record, partner: Record) -> dict[Value, float]:
        given = {value.path: (value, other) for value, other in pair_values(record.inputs, partner.inputs) if other}
        allowances = {}
        for value, other in pair_values(record.outputs, partner.outputs):
            old, gradient = given.get(value.path), given.get(f"{value.path}.grad")
            if other and old and gradient:
                error = self._drift.worst_gradient(value.path, self.error_of(gradient[0].content))
                allowances[value] = self._allow.for_update(old, (value, other), error)
        return allowances

    def _check_saved(self, record: Record) -> None:
        inputs = self._take_inputs(record)
        for value, flow in inputs:
            self._spread(record, value, flow)
        if partner := self._pairing.sure.get(record):
            before = join([self._inside[record.parent], self._drift.flow(is_state=False)])
            allowed = max(self._allow.for_region(record, before), self._allow.for_unknown_past())
            compared = self._check_plain(record, partner, before, allowed)
            compared &= plain_results(record).keys() == plain_results(partner).keys()
            compared &= len(record.inputs) == len(partner.inputs)
            if compared and all(self.is_judged(value.content) or value.status in HOLDS_NO_DATA for value, _ in inputs):
                self.judged.add(record)

    def _check_plain(self, record: Record, partner: Record, before: Flow, allowed: float) -> bool:
        """Judges the results that are not tensors. False if there was nothing to look at."""
        for finding in plain_differences(record, partner, before.noise):
            self.all_identical = False
            flow = self._judge.settle(finding, before, allowed + REGION_MARGIN * self._host_error, sure=True)
            self._spread(record, finding.value, self._judge.at_boundary(record, finding.value, flow))
        return not (is_opaque(record) or is_opaque(partner))

    def _spread(self, record: Record, value: Value, flow: Flow) -> None:
        """Tells the enclosing module what has been made inside it."""
        if (name := parameter_name(record, value)) is not None:
            self._drift.observe(name, flow)
            flow = flow._replace(error=0.0, noise=0.0)  # nothing in this pass is computed from it
        elif value.written and value.role == "parameter":
            self._drift.observe(value.name, flow)
        if flow.suspicion is not None:
            flow = flow._replace(suspicion=None)
        self._inside[record.parent] = join((self._inside[record.parent], flow))
        line = record.line
        if (
            flow.noise > self._activations.noise
            and line.phase == "forward"
            and (line.call is not None or line.kind == "value")
        ):
            self._activations = flow

    def _has_other_setting(self, record: Record, incoming: Flow) -> bool:
        """A different number is evidence by itself, however small its effect on this input."""
        settings = differing_settings(record, self._pairing.sure[record])
        least = REGION_MARGIN * (self._host_error + min(self._allow.unit, 2.0**-10))
        return bool(settings) and settings[0].change > least and not (incoming.flip or incoming.suspicion)

    def _compare(self, record: Record, value: Value, other: Value) -> Difference | None:
        difference = self._differences.between(value.content, other.content)
        if difference is None:
            if value.status == other.status == fmt.MEASURED and not (value.content.saved and other.content.saved):
                self._judge.unsettled[record] = None
        elif not difference.identical and value.status not in HOLDS_NO_DATA:
            self.all_identical = False
        return difference


def _is_scratch(record: Record, result: Value) -> bool:
    """A kernel's workspace, whose size may follow from the dtype or the processor. That of `empty` is the user's."""
    return result.status == fmt.UNINITIALISED and record.outputs[0].status != fmt.UNINITIALISED


def _at_least(flow: Flow, noise: float) -> Flow:
    return flow._replace(noise=max(flow.noise, noise), measured=max(flow.measured, noise))
