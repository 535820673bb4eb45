"""Judges operators, each against the measured errors of its own inputs, and carries errors along the dataflow.

Operators locate: they find faults that a module's edge would dilute, and say where inside a module an error arose. What
they allow never excuses an edge. An operator's finding is a suspect until it is seen to have an effect.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.distance import OTHER_SHAPE, Distance, Special, is_reshaped, peak_share, scale
from npu_probe.analysis.judge import flips, rounding
from npu_probe.analysis.judge.conditioning import Operand, expected_error
from npu_probe.analysis.judge.edges import is_new_memory
from npu_probe.analysis.judge.module_call import ModuleCall, attention_gain
from npu_probe.analysis.judge.modules import Modules
from npu_probe.analysis.judge.outcomes import AFTER_FLIP, DRAWN, Doubt, Evidence, Finding, Kind, Outcome, only_noise
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.judge.settings import decisive_settings, differing_settings
from npu_probe.analysis.judge.state import CLEAN, UNRELATED, Flow, State, confirms, join
from npu_probe.analysis.judge.weights import judge_weight
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.numerics.operators import STEPPING, attends, base_name, is_built_in, multiplies, only_moves
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value

_Operands = list[tuple[Value, Value | None, Flow]]  # the target's value, the reference's, and the flow
_CHOOSERS = ("argmax", "argmin", "max", "min", "topk")
_MOST_ANCESTORS = 64  # operators that are searched for a flip


class Operators:
    """The operators of one step."""

    def __init__(self, state: State, modules: Modules) -> None:
        self._state, self._modules, self._measured = state, modules, state.measured
        self._pairs, self._precision, self._flows = state.measured.pairing.pairs, state.measured.precision, state.flows
        self._written: dict[str, Flow] = {}  # by the name of an operator that wrote to a part of some memory

    def judge(self, record: Record, call: ModuleCall) -> None:
        """Gives each result of an operator its flow, and its outcome if it has a partner."""
        line, pair = record.line, self._pairs.get(record)
        if self._measured.loss_scale is not None and calls.keeps_loss_scale(record):
            pair = None
        if self._measured.following is not None and call.pair is None and self._accept_drawn(record, pair):
            return
        inputs: Sequence[Port] = pair.inputs if pair else [(value, None) for value in calls.inputs_read(record)]
        given = [(value, other, self._read(record, call, pair, value, other)) for value, other in inputs if value]
        is_own_forward = line.phase == "forward" and call.pair is not None
        if is_own_forward and not call.attends and attends(line.op):
            call.attends = "attention" in line.op or len(record.outputs[0].shape if record.outputs else ()) > 2
        incoming = given[0][2] if len(given) == 1 else join([flow for _, _, flow in given])
        if given and given[0][0].content.line.status == fmt.UNINITIALISED and calls.is_view(record):
            incoming = Flow(
                call.traced, 1.0, None, call.flip
            )  # what a kernel has filled it with by the time it is read
        if not record.outputs and line.returned:
            self._to_host(record, incoming)
        groups = _by_position(given, record)
        outputs: Sequence[Port] = pair.outputs if pair else [(value, None) for value in record.outputs]
        for value, other in outputs:
            if value is None or (value.content in self._modules.settled and value.content in self._flows):
                continue
            operands = given if groups is None else groups[value.path.rpartition(".")[2]] + groups[""]
            flow = incoming if groups is None else join([flow for _, _, flow in operands])
            if flow.is_noise and not _gives_noise(record, operands):
                flow = flow._replace(is_noise=False)
            judged = self._result(pair, call, value, other, operands, flow) if pair and other else None
            if judged is None:
                hops = _hops(record)
                judged = self._flows[value.content] = flow._replace(hops=flow.hops + hops) if hops else flow
            if value.written:
                self._written[record.name] = judged
            if judged.error > call.traced and value.role != "parameter":
                call.traced = judged.error
        if is_own_forward and pair is not None and not only_moves(line.op):
            call.hops += pair.certain / 2

    def _accept_drawn(self, record: Record, pair: Pair | None) -> bool:
        """Outside the model a follower draws its own numbers. It takes the leader's where they enter a module."""
        state = self._state
        if "random" not in record.line.flags and not any(v.content in state.drawn for v in record.inputs):
            return False
        if pair is None and not calls.is_transparent(record):
            return False
        if pair is not None and differing_settings(record, pair.reference):
            return False
        ports = [(a, b) for a, b in pair.outputs if a and b] if pair else []
        if ports and all((distance := state.measure(record, *port)) and not distance.absolute for port in ports):
            return False
        state.drawn.update(each for v in record.outputs for each in (v.content, v.content.base) if each)
        for value, other in ports:
            state.accept(value, other, Outcome(Kind.WITHIN, DRAWN, 0.0, math.inf))
        return True

    def _to_host(self, record: Record, flow: Flow) -> None:
        """For `item` and its like, after which a value may steer the run where no record shows it."""
        state, suspect = self._state, flow.suspect
        state.host_error = max(state.host_error, 1.0 if suspect or state.judgement.findings else flow.error)
        if suspect is not None and (suspect.certain or (record.parent is None and record in self._pairs)):
            state.report(suspect)

    # Inputs

    def _read(self, record: Record, call: ModuleCall, pair: Pair | None, value: Value, other: Value | None) -> Flow:
        """The flow of an operator's input, which is judged here if no paired call has made it."""
        state, content = self._state, value.content
        flow = self._flows.get(content)
        if flow is None:
            flow = self._flows[content] = self._inherited(record, call, value)
        if other is not None and pair is not None and pair.certain and (content, other.content) not in state.outcomes:
            if value.role in ("parameter", "buffer") and content.base is None and content.replaces is None:
                flow = judge_weight(state, record, value, other)
            if (content, other.content) not in state.outcomes:
                flow = self._first_read(record, call, value, other, flow)
        suspect, flip = flow.suspect, flow.flip
        if suspect is not None and other is not None and self._has_left(suspect, record):
            distance = self._measured.distances.between(content, other.content) or suspect.distance
            return state.blame(suspect, value, other, distance)
        if flip is not None and flow.error and record.parent is None and record.line.call is not None:
            is_given_back = record.line.root != flip.record.line.root and record.line.phase == "forward"
            if is_given_back and is_discrete(content.line.dtype):
                state.report(flip)
        return flow

    def _inherited(self, record: Record, call: ModuleCall, value: Value) -> Flow:
        """The flow of a value that no recorded operator gave. It can stem from anything in the module so far."""
        state, content = self._state, value.content
        if content.line.status in (fmt.DESTINATION, fmt.UNINITIALISED) and not calls.is_measured(value):
            return CLEAN
        if value.role in ("parameter", "buffer"):
            return Flow(min(state.drift.tensors.get(value.name or "", 0.0), UNRELATED))
        error = call.traced
        if content.line.carried or record.line.phase == "optimizer":
            error = max(error, state.past.state, state.past.activations)
        elif call.pair is None and record.line.phase == "backward":
            error = max(error, self._modules.outside.traced)
        elif call.pair is None and calls.is_given(value) and not self._modules.is_filtered:
            error = max(call.error, 0.0 if calls.is_measured(value) else error)
        written = self._written.get(content.producer_name or "", CLEAN)
        if content.line.status == fmt.SKIPPED and calls.is_given(value):  # another tool's dump may hold no inputs
            written = Flow(suspect=state.latest_suspect)
        hops = call.hops * (not call.complete or call.pair is None)
        return join([Flow(error, hops, None, call.flip), written])

    def _first_read(self, record: Record, call: ModuleCall, value: Value, other: Value, flow: Flow) -> Flow:
        state = self._state
        distance = state.measure(record, value, other)
        # A custom operator's schema has no way to say that it fills an argument without reading it.
        if value.written and not record.op.startswith("aten.") and is_new_memory(value):
            if distance is None:
                return CLEAN
            if rounding.is_unrelated(distance):
                return state.accept_leftovers(value, other, distance)
        # A view reads nothing, and a kernel may have filled the memory by the time that it is read.
        if distance is None and value.status == fmt.UNINITIALISED and not calls.is_view(record):
            doubt = Finding(record, value, other, Distance(math.inf), at_input=True, doubt=Doubt.UNINITIALISED)
            return flow._replace(suspect=doubt)
        if distance is None or distance.identical:
            return flow if distance is None else CLEAN
        outcome = state.weigh(record, value, other, distance, self._expected_of_region(call, record, value, flow))
        if is_discrete(value.dtype) and not distance.special and record.module not in self._precision.quantised:
            if flow.flip is not None and flow.error:
                return state.accept(value, other, Outcome(Kind.WITHIN, AFTER_FLIP, flow.error, 1.0), flow.flip)
            outcome = Outcome(Kind.OVER, "", distance.symmetric) if distance.absolute else outcome
        distance = OTHER_SHAPE if is_reshaped(value.content, other.content) else distance
        finding = state.finding(record, value, other, distance, outcome, flow.error)
        finding.at_input = True
        return self._pass_on(finding, outcome, flow)

    def _has_left(self, suspect: Finding, reader: Record) -> bool:
        """Whether a suspect has reached another module call, with no edge on the way that could judge it."""
        if suspect in self._state.reported:
            return True
        if suspect.certain:
            return _scope(reader) != _scope(suspect.record) and not suspect.at_input
        if suspect.doubt not in (None, Doubt.WIDE) or suspect.distance.special is Special.SHAPE:
            return False
        call = self._modules.calls.get(suspect.record.parent)
        if suspect.record.line.kind != "op" or (call is not None and call.pair is not None and call.complete):
            return False
        maker = calls.maker_of(suspect.value.content) if suspect.at_input and suspect.value else None
        return _scope(reader) != _scope(maker or suspect.record) and reader.line.phase != "optimizer"

    # Results

    def _result(
        self, pair: Pair, call: ModuleCall, value: Value, other: Value, operands: _Operands, incoming: Flow
    ) -> Flow | None:
        """Judges a result of a paired operator. None if there was nothing to compare."""
        state, record = self._state, pair.target
        distance = state.measure(record, value, other)
        if distance is None or distance.identical:
            return distance and CLEAN
        is_choice = is_discrete(value.content.line.dtype) and record.module not in self._precision.quantised
        is_twin = pair.certain and incoming.suspect is None and not incoming.hops and self._reads_alike(pair)
        if is_twin and not is_choice:
            expected = self._expected_by_rule(record, value, other, distance, operands, incoming)
        else:
            expected = self._expected_of_other(call, record, value, operands, incoming)
        outcome = state.weigh(record, value, other, distance, expected)
        is_set_otherwise = is_twin and record.line.arguments != pair.reference.line.arguments
        is_plain = not (is_choice or is_set_otherwise or incoming.suspect or self._measured.exact)
        if outcome.kind is Kind.WITHIN and is_plain:
            if incoming.error and is_twin and base_name(record.line.op) in STEPPING:
                call.error = max(call.error, min(outcome.error, outcome.allowed))
            if record.parent is None and outcome.allowed < math.inf and record.line.phase != "optimizer":
                state.note_resolution(_scope(record), outcome.allowed)
            return state.accept(value, other, outcome, incoming.flip)
        if not pair.certain and (outcome.kind is not Kind.WITHIN or is_choice):
            return None
        if outcome.kind is Kind.UNCHECKED and record.line.phase == "forward" and _is_by_product(record, value):
            state.outcomes[value.content, other.content] = outcome
            return None  # it counts through the backward operator that reads it
        finding = state.finding(record, value, other, distance, outcome, incoming.error)
        if is_reshaped(value.content, other.content) and outcome.kind is not Kind.WITHIN:
            finding.distance = OTHER_SHAPE
        else:
            is_sharp = is_twin and (is_set_otherwise or not (call.forward or call).has_drawn)
            finding.certain = is_sharp and self._is_certain(finding, outcome, operands, incoming)
        is_set_otherwise &= distance.special is not Special.SHAPE
        if is_set_otherwise and decisive_settings(record, pair.reference, state.least_setting):
            outcome = Outcome(Kind.OVER, "", outcome.error)
            finding.evidence, finding.certain, finding.doubt, finding.allowed = Evidence.SETTING, True, None, 0.0
        elif record.line.collective is not None:
            finding.evidence, finding.certain = Evidence.COLLECTIVE, outcome.kind is Kind.OVER
        elif is_choice and distance.absolute and not self._measured.exact:
            if (flow := self._accept_choice(call, finding, operands, incoming)) is not None:
                return flow
            outcome = Outcome(Kind.OVER, "", outcome.error)
            finding.certain, finding.doubt = is_twin and not distance.special, None
        return self._pass_on(finding, outcome, incoming)

    def _reads_alike(self, pair: Pair) -> bool:
        """Whether the two operators read tensors of the same shapes, and no integers that differ."""
        for value, other in pair.inputs:
            if value is None or other is None or value.content.line.shape != other.content.line.shape:
                return False
            if is_discrete(value.content.line.dtype):
                judged = self._state.outcomes.get((value.content, other.content))
                if judged.error if judged and judged.passed else self._flows.get(value.content, CLEAN).error:
                    return False
        return pair.target.line.op != fmt.REGION

    def _is_certain(self, finding: Finding, outcome: Outcome, operands: _Operands, incoming: Flow) -> bool:
        """Whether an operator is so far beyond its rule that the rule's own roughness cannot be the reason."""
        line, is_gross = finding.record.line, rounding.is_gross(finding.distance)
        if outcome.kind is not Kind.OVER or line.phase == "optimizer" or self._state.padded:
            return False
        if any(flow.is_noise for _, _, flow in operands):
            return False
        if attends(line.op) and not is_gross and self._measured.padding.has_rows_without_keys(line.root):
            return False
        is_far = outcome.error > thresholds.CERTAIN_MARGIN * outcome.allowed
        return not (incoming.error and is_built_in(line.op)) or (is_far and (incoming.flip is None or is_gross))

    def _pass_on(self, finding: Finding, outcome: Outcome, incoming: Flow) -> Flow:
        """Accepts a value that agrees, and holds any other under the earliest suspect."""
        state, (value, other), suspect = self._state, finding.values, incoming.suspect
        if self._measured.exact:
            return state.demand_bits(finding, outcome, value, other)
        if incoming.is_noise and outcome.kind is not Kind.WITHIN and not finding.distance.special:
            outcome = only_noise(outcome.error)
        if suspect is not None and confirms(finding.distance, suspect):
            return state.hold(value, other, suspect, incoming)
        if outcome.kind is Kind.WITHIN:
            return state.accept(value, other, outcome, incoming.flip)
        if suspect is None and finding.doubt in (None, Doubt.WIDE) and not finding.certain:
            if incoming.flip is not None and self._is_rerouted(finding.record):
                finding.doubt = Doubt.REROUTED
            elif fmt.UNVERIFIED in (value.status, other.status) and calls.is_filled_by_index(value.content):
                finding.doubt = Doubt.UNINITIALISED
            elif finding.record.parent is None and self._measured.padding.has_rows_without_keys(finding.record.root):
                finding.doubt = None if rounding.is_gross(finding.distance) else Doubt.PADDING
        return state.hold(value, other, suspect or finding, incoming._replace(is_noise=False))

    # What to expect

    def _expected_by_rule(
        self, record: Record, value: Value, other: Value, distance: Distance, operands: _Operands, incoming: Flow
    ) -> Expected:
        """For an operator whose inputs were all measured. Its own rule is looked up only if the error needs it."""
        line, precision = record.line, self._precision
        unit = precision.unit_in(record.module, incoming.error, True)
        if line.phase == "optimizer":
            unit = max(UNITS.get(value.dtype, unit), UNITS.get(other.dtype, unit))
        floor = precision.spacing and precision.underflow(value.content.size, line.phase == "backward")
        typical, margin = incoming.error + unit, thresholds.OPERATOR_MARGIN
        if line.collective is not None:  # the errors of other ranks are not known here
            margin = thresholds.BACKWARD_MARGIN * thresholds.INHERITED_CEILING
            return Expected("the error of its inputs", typical, margin, floor)
        is_far = distance.symmetric * thresholds.SKETCH_SPREAD > min(margin * typical, thresholds.LEAST_CEILING)
        moves_all = only_moves(line.op) and not (operands and value.content.size < operands[0][0].content.size)
        if not (is_far and 0 < distance.norm < math.inf) or moves_all:
            return Expected("the error of its inputs", typical, margin, floor)
        reals = ((v, o, flow) for v, o, flow in operands if v.norm is not None and not is_discrete(v.dtype))
        given = [self._operand(v, o, flow.error + unit) for v, o, flow in reals]
        absolute = expected_error(line.op, given, self._operand(value, other, unit))
        may_be_zero = line.phase != "forward" or _is_by_product(record, value)  # as a norm's mean is after another
        zero = rounding.true_zero(precision, absolute / typical) if may_be_zero else None
        return Expected("the operator's conditioning", max(typical, absolute / distance.norm), margin, floor, zero)

    def _operand(self, value: Value, other: Value | None, error: float) -> Operand:
        norm = self._measured.norm(value.content, other.content) if other else scale(value.content.summary)
        return Operand(value.shape, norm, norm * peak_share(value.content), error)

    def _expected_of_other(
        self, call: ModuleCall, record: Record, value: Value, operands: _Operands, incoming: Flow
    ) -> Expected:
        """For an operator whose inputs are not all known to be alike. In backward, some cancel or jump all the same."""
        expected, name = self._expected_of_region(call, record, value, incoming), base_name(record.line.op)
        if record.line.phase == "backward" and name == "sum":  # as for a bias
            return expected._replace(zero=rounding.true_zero(self._precision, operands[0][0].norm or 0.0))
        if record.line.phase == "backward" and (name in STEPPING or "pool" in name):
            jump = rounding.share_that_jumps(incoming.error, value.content.size or 1, peak_share(value.content))
            return expected._replace(error=expected.error + jump / 2)
        return expected

    def _expected_of_region(self, call: ModuleCall, record: Record, value: Value, flow: Flow) -> Expected:
        """For a value that was last compared several operators ago, or whose operators differ between the runs."""
        precision, root, is_backward = self._precision, record.line.root, record.line.phase != "forward"
        if call.pair is not None:
            return call.expected(precision, value.content, flow.error, flow.hops)
        typical = flow.error + rounding.roundings(precision.unit_in(record.module, flow.error, False), flow.hops)
        modules = record.module, record.module.rpartition(".")[0]
        gain = max(self._attention_gains.get((root, module), 1.0) for module in modules)
        margin = thresholds.BACKWARD_MARGIN if is_backward else thresholds.FORWARD_MARGIN
        floor = precision.underflow(value.content.size, is_backward)
        return Expected("the error of what it was computed from", typical, margin * gain, floor)

    @functools.cached_property
    def _attention_gains(self) -> dict[tuple[int | None, str], float]:
        """Without module records: how much the attention in each module amplifies, by the operands of its operator."""
        records = (each for view in self._measured.views for each in view.records if each.parent is None)
        return {
            (record.line.root, record.module): attention_gain([value.content for value in record.inputs[:2]])
            for record in records
            if record.line.phase == "forward" and "attention" in record.line.op
        }

    # Choices

    def _accept_choice(self, call: ModuleCall, finding: Finding, operands: _Operands, incoming: Flow) -> Flow | None:
        """Accepts integers that follow from a flip, or are one."""
        state, (value, other), record = self._state, finding.values, finding.record
        if flipped := [flow for given, _, flow in operands if flow.flip and flow.error and is_discrete(given.dtype)]:
            outcome = Outcome(Kind.WITHIN, AFTER_FLIP, max(flow.error for flow in flipped), 1.0)
            return state.accept(value, other, outcome, flipped[0].flip)
        scores = [given.content for given, _, _ in operands if not is_discrete(given.dtype)]
        if incoming.suspect is not None or not (scores or incoming.hops):
            return None
        if finding.distance.special:  # as from `nonzero`
            finding.doubt = Doubt.REROUTED
            return state.hold(value, other, finding, incoming) if incoming.error else None
        error = (incoming.error + self._precision.unit) * max(map(flips.offset_of, scores), default=1.0)
        if call.pair is not None and call.complete and call.values:
            error = min(error, call.choice_error())
        name = base_name(record.line.op)
        if "pool" in name:  # many elements tie, and what it chose is its other result
            call.step_error = max(call.step_error, incoming.error)
            return state.accept(value, other, Outcome(Kind.WITHIN, "ties", incoming.error, math.inf))
        if "sort" in name:  # all of a long row may change places, which matters only where the order is used
            finding.doubt = Doubt.REROUTED
            flow = state.accept_flip(finding, error, thresholds.WIDEST_CHOICE)
            return flow or state.hold(value, other, finding, incoming._replace(flip=finding))
        flow = state.accept_flip(finding, error, None if name == "topk" else 1, self._margins_allow(finding, operands))
        if flow is not None and call.pair is not None:
            self._modules.learn(call, value, flow, other)
        elif flow is not None and record.line.call is None:
            state.judgement.flips.append(finding)
        return flow

    def _margins_allow(self, finding: Finding, operands: _Operands) -> bool:
        """False if the saved scores show that a choice which differs was no near tie."""
        (value, other), line = finding.values, finding.record.line
        scores = next(((v.content, o.content) for v, o, _ in operands if o and not is_discrete(v.dtype)), None)
        if scores is None or base_name(line.op) not in _CHOOSERS:
            return True
        is_by_row = line.arguments.get("dim", -1) in (-1, len(scores[0].line.shape) - 1)
        choices = value.content, other.content
        return not is_by_row or flips.margins_explain(choices, scores, self._precision.unit) is not False

    def _is_rerouted(self, record: Record) -> bool:
        """Whether flipped integers have selected or sorted what it reads, since anything before was compared."""
        unvisited, seen = [record], set[Record]()
        while unvisited and len(seen) < _MOST_ANCESTORS:
            for value in unvisited.pop().inputs:
                flow, maker = self._flows.get(value.content, CLEAN), value.content.producer
                if flow.flip is not None and flow.error and is_discrete(value.dtype):
                    return True
                if maker is not None and maker not in seen and (flow.hops or calls.is_transparent(maker)):
                    seen.add(maker)
                    unvisited.append(maker)
        return False


def _scope(record: Record) -> tuple[str, int | None, str]:
    return record.module, record.line.call, record.line.phase


def _is_by_product(record: Record, result: Value) -> bool:
    """Whether it is a further result of another shape, such as a norm's mean or attention's logsumexp."""
    return not result.written and result.content.size < record.outputs[0].content.size


def _gives_noise(record: Record, operands: _Operands) -> bool:
    """Whether it multiplies by an operand that is nothing but rounding, or has no other to speak of."""
    return multiplies(record.line.op) or all(f.is_noise or v.content.size == 1 or not v.norm for v, _, f in operands)


def _hops(record: Record) -> float:
    """How many operators that round it stands for. A region of a compiled graph stands for many."""
    if record.line.op != fmt.REGION:
        return not only_moves(record.line.op)
    weights = sum(value.role == "parameter" for value in record.inputs)
    return len(record.line.arguments.get("operators", ())) + thresholds.HOPS_OF_MODULE * weights or 1


def _by_position(given: _Operands, record: Record) -> dict[str, _Operands] | None:
    """For an operator that works on lists: the operands of each result, by its index. Under "" are those of all."""
    if len(record.outputs) < 2 or not ("foreach" in record.line.op or "_fused_" in record.line.op):
        return None
    groups: dict[str, _Operands] = defaultdict(list)
    for each in given:
        groups[each[0].path.rpartition(".")[2] if "." in each[0].path else ""].append(each)
    return groups
