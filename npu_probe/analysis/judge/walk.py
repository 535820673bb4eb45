"""The judge: walks through one step, gives each pair of values its outcome, and finds where differences begin.

Edges judge. What a module's own code makes, be it its result or a child's input, is held against the measured error of
what that code could read. Operators locate. Each is held against the measured error of its own inputs, which finds
faults that an edge would dilute, and never excuses an edge.

A difference that may have no effect travels on as a *suspect*. It is dropped where a later value agrees, and reported
where it reaches a value that must agree.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from npu_probe.analysis import calls
from npu_probe.analysis.distance import OTHER_SHAPE, Distance, Special, is_reshaped, scale
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.conditioning import Operand, expected_error
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.gradients import Gradients
from npu_probe.analysis.judge.last_uses import last_views, last_writes, selects_otherwise
from npu_probe.analysis.judge.module_call import ModuleCall, has_heads, weight_error
from npu_probe.analysis.judge.outcomes import EQUAL, NOISE, Doubt, Evidence, Finding, Judgement, Kind, Outcome
from npu_probe.analysis.judge.plain_values import plain_differences
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.judge.settings import decisive_settings
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.numerics.operators import STEPPING, attends, base_name, is_built_in, only_moves
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value


class Flow(NamedTuple):
    """What is known of a value's error."""

    error: float = 0.0  # the part that is accounted for: measured, or else that of what it was computed from
    hops: float = 0.0  # operators since it was measured
    suspect: Finding | None = None
    flip: Finding | None = None  # a choice upstream went the other way
    is_noise: bool = False  # it is nothing but rounding in both runs


CLEAN = Flow()
_CHOOSERS = ("argmax", "argmin", "max", "min", "topk")
_HELD = Outcome(Kind.UNCHECKED, "it differs, and only a later value can tell whether that matters")


def judge(measured: Measured, past: Drift) -> tuple[Judgement, Drift]:
    """The outcomes and findings of a step, and the drift that it leaves."""
    walk = _Walk(measured, past)
    walk.run()
    return walk.judgement, walk.drift


def _join(flows: Iterable[Flow]) -> Flow:
    error = hops = 0.0
    suspect = flip = None
    is_noise = False
    for its_error, its_hops, its_suspect, its_flip, its_noise in flows:
        error = its_error if its_error > error else error  # several times faster than `max`
        hops = its_hops if its_hops > hops else hops
        if its_suspect is not None and (suspect is None or its_suspect.certain > suspect.certain):
            suspect = its_suspect
        flip, is_noise = flip or its_flip, is_noise or its_noise
    return Flow(error, hops, suspect, flip, is_noise)


class _Walk:
    def __init__(self, measured: Measured, past: Drift) -> None:
        self.judgement, self.drift = Judgement(), past.copy()
        self._past, self._measured = past, measured
        self._records, self._pairs = measured.target.records, measured.pairing.pairs
        self._distances, self._precision = measured.distances, measured.precision
        self._outcomes = self.judgement.outcomes
        self._gradients = Gradients(measured, past, self.drift)
        self._flows: dict[Content, Flow] = {}
        self._written: dict[str, Flow] = {}  # by the name of an operator that wrote to a part of some memory
        self._at_edges: set[tuple[Content, Content]] = set()
        self._settled: set[Content] = set()  # judged at an edge, which may come before the operator that made it
        self._leftovers: set[Content] = set()
        self._reported: set[Finding] = set()
        self._padded: set[int | None] = set()  # root calls in which padded rows have come to differ
        self._calls: dict[Record | None, ModuleCall] = {}
        self._late: dict[ModuleCall, list[Port]] = {}  # gradients that a call will be given later
        self._host_error = 0.0  # of numbers that went to Python, and may come back as scalar arguments
        self._time = 0
        self._latest: Finding | None = None  # suspect
        self._is_filtered = any(v.header.config.get(key) for v in measured.views for key in ("include", "exclude"))
        hops = rounding.HOPS_OF_MODEL * self._is_filtered
        self._outside = ModuleCall(None, None, None, self._precision.unit, False, error=past.activations, hops=hops)
        self._outside.traced = past.activations
        self._loss = ModuleCall(None, None, None, self._precision.unit, True, self._outside, hops=hops)

    def run(self) -> None:
        for self._time, record in enumerate(self._records):
            call = self._call_of(record.parent, record)
            if self._late:
                self._take_late(record)
            if record.line.kind == "op":
                self._operator(record, call)
            elif (pair := self._pairs.get(record)) is None:
                continue
            elif record.line.kind != "module":
                self._saved(pair, call)
            elif record.line.phase == "optimizer":
                self._update(pair)
            else:
                self._close(self._call_of(record, record))
        self._last_uses()
        self.drift.step = self._records[0].step if self._records else self._past.step
        self.drift.activations = self._outside.error
        if not self._calls:  # no module has a record
            self.drift.activations, self.drift.state = self._outside.traced, max(self.drift.state, self._loss.traced)

    # Outcomes and findings

    def _weigh(self, record: Record, value: Value, other: Value, distance: Distance, expected: Expected) -> Outcome:
        noise = self._measured.noise
        normal = noise.get(other.content) or noise.get(value.content) if noise else None
        outcome = rounding.weigh(distance, value.content, expected, normal)
        spread = rounding.SKETCH_SPREAD
        if outcome.allowed < outcome.error * spread < outcome.allowed * spread**2 and not distance.exact:
            if not self.judgement.findings:
                self.judgement.unsettled[record] = None
        return outcome

    def _finding(self, record: Record, port: Port, distance: Distance, outcome: Outcome, error: float) -> Finding:
        finding = Finding(record, *port, distance, error, outcome.allowed, time=self._time)
        finding.doubt = Doubt.WIDE if outcome.kind is Kind.UNCHECKED else None
        return finding

    def _report(self, finding: Finding) -> None:
        if finding not in self._reported:
            self._reported.add(finding)
            (self.judgement.doubts if finding.doubt else self.judgement.findings).append(finding)
            if finding.value and finding.other and finding.evidence is not Evidence.UPDATE:
                kind, why = (Kind.UNCHECKED, finding.doubt.value) if finding.doubt else (Kind.OVER, "")
                outcome = Outcome(kind, why, finding.distance.symmetric, finding.allowed)
                self._outcomes[finding.value.content, finding.other.content] = outcome

    def _accept(self, value: Value, other: Value, outcome: Outcome, flip: Finding | None) -> Flow:
        """Takes the measured error for the value's own from here on."""
        self._outcomes[value.content, other.content] = outcome
        is_noise = outcome.why is NOISE
        flow = self._flows[value.content] = Flow(0.0 if is_noise else min(outcome.error, 2.0), 0.0, None, flip, is_noise)
        return flow

    def _hold(self, value: Value, other: Value, suspect: Finding, accounted: Flow) -> Flow:
        is_reported = suspect in self._reported and not suspect.doubt
        self._outcomes[value.content, other.content] = Outcome(Kind.OVER, "", math.inf) if is_reported else _HELD
        flow = self._flows[value.content] = accounted._replace(suspect=suspect)
        self._latest = suspect
        return flow

    def _blame(self, finding: Finding, value: Value, other: Value, distance: Distance) -> Flow:
        """Reports a finding, which has reached this value."""
        self._report(finding)
        kind = Kind.UNCHECKED if finding.doubt else Kind.OVER
        error = 2.0 if distance.special or is_discrete(value.dtype) else distance.symmetric
        outcome = Outcome(kind, finding.doubt.value if finding.doubt else "", error, finding.allowed)
        return self._accept(value, other, outcome, None)

    def _measure(self, record: Record, value: Value, other: Value) -> Distance | None:
        """None if there is nothing to judge. Equal values get their outcome here."""
        mine, theirs = value.content, other.content
        if mine.line.status == fmt.UNINITIALISED == theirs.line.status and record.line.kind != "value":
            return None
        distance = self._distances.between(mine, theirs)
        if distance is None:
            if mine.line.status == fmt.MEASURED == theirs.line.status and not (mine.saved and theirs.saved):
                self.judgement.unsettled[record] = None
        elif distance.special is Special.SHAPE and mine.line.status in calls.HOLDS_NO_DATA:
            return None
        elif distance.identical:
            self._outcomes[mine, theirs], self._flows[mine] = EQUAL, CLEAN
        elif record.line.root in self._padded:
            return self._measured.padding.real_rows(record.line.root, mine, theirs) or distance
        return distance

    def _demand_bits(self, finding: Finding, outcome: Outcome, value: Value, other: Value) -> Flow:
        finding.evidence = Evidence.BITS if outcome.kind is Kind.WITHIN else finding.evidence
        finding.allowed, finding.doubt = 0.0, None
        if self.judgement.findings:
            return self._accept(value, other, Outcome(Kind.OVER, "", outcome.error), None)
        return self._blame(finding, value, other, finding.distance)

    # Module calls

    def _call_of(self, module: Record | None, inner: Record) -> ModuleCall:
        """Opens the call if need be: its record comes after its children's, but its inputs were there before them."""
        if module is None:
            if inner.line.phase != "backward":
                return self._outside
            self._loss.error = max(self._loss.error, self._outside.error)
            return self._loss
        if (call := self._calls.get(module)) is not None:
            return call
        outer = self._call_of(module.parent, module)
        if (pair := self._pairs.get(module)) is None:
            self._calls[module] = outer
            return outer
        call = self._calls[module] = self._begin(pair, outer)
        ports = pair.inputs
        if call.is_backward and len(ports) > 1:  # the gradient of an intermediate result arrives midway
            ports = sorted(filter(all, ports), key=lambda port: port[0].content.line.id if port[0] else -1)
            ports, self._late[call] = ports[:1], ports[1:]
        flows = [flow for port in ports if (flow := self._take(call, port)) is not None]
        call.only_noise = call.is_backward and bool(flows) and not self._late.get(call) and all(f.is_noise for f in flows)
        if not call.complete:
            call.error, call.hops = max(call.error, outer.error), max(call.hops, outer.hops)
            call.traced, call.flip = max(call.traced, outer.traced), call.flip or outer.flip
        return call

    def _begin(self, pair: Pair, outer: ModuleCall) -> ModuleCall:
        record, is_backward = pair.target, pair.target.line.phase == "backward"
        call = ModuleCall(record, pair, outer, self._precision.unit, is_backward)
        outer.has_children = True
        if self._hidden:
            call.hops = rounding.HOPS_OF_MODULE * (self._hidden[record] + self._hidden[pair.reference])
        if record.line.flags or pair.reference.line.flags:
            call.complete = not (calls.in_graph(record) or calls.in_graph(pair.reference))
            is_opaque = "compiled" in (*record.line.flags, *pair.reference.line.flags) and call.complete
            call.hops += rounding.HOPS_OF_MODEL * is_opaque
        if not is_backward:
            weights = sum(v.role == "parameter" and len(v.content.line.shape) > 1 for v in record.inputs)
            call.hops += rounding.HOPS_OF_MATRIX * weights or rounding.HOPS_OF_MODEL * self._is_filtered
            call.attends = has_heads(record)
            losses = (v.content.summary.norm for v in record.outputs if v.content.line.shape == ())
            call.makes_loss = next(losses, None)
        elif (forward := self._calls.get(record.forward)) is not None and forward.record is record.forward:
            call.forward, call.error, call.traced, call.hops = forward, forward.error, forward.traced, forward.hops
            call.flip, call.rerouted, call.unit = forward.flip, forward.rerouted, forward.unit
        else:  # its forward pass was not recorded, or lies in another step
            call.error = max(self._past.activations, rounding.unknown_past(call.unit))
            call.attends = True
        return call

    @functools.cached_property
    def _hidden(self) -> Counter[Record]:
        """For each module call of either run: how many calls inside it have no partner."""
        paired = {*self._pairs, *(pair.reference for pair in self._pairs.values())}
        counts: Counter[Record] = Counter()
        for record in (each for view in self._measured.views for each in view.records):
            if record.line.kind == "module" and record not in paired and not record.recomputed:
                outer = record.parent
                while outer is not None and outer not in paired:
                    outer = outer.parent
                counts.update([outer] if outer else [])
        return counts

    def _take_late(self, record: Record) -> None:
        now = max((value.content.line.id for value in record.inputs), default=-1)
        for call, ports in list(self._late.items()):
            is_closing = record is call.record
            while ports and (is_closing or (ports[0][0] is not None and ports[0][0].content.line.id <= now)):
                assert call.outer is not None
                call.outer.error = max(call.outer.error, call.error)  # it may sum what came from inside
                self._take(call, ports.pop(0))
            if not ports:
                del self._late[call]

    def _take(self, call: ModuleCall, port: Port) -> Flow | None:
        """Judges an input of a module, and lets the call know of it."""
        (value, other), record, outer = port, call.record, call.outer
        assert record is not None and outer is not None
        if (either := value or other) and either.role == "activation" and "mask" in either.path:
            call.has_mask = True
        if value is None or other is None:
            call.complete &= not (either and either.status == fmt.FUSED)
            return None
        if value.role in ("parameter", "buffer") and value.content not in self._leftovers:
            flow = self._weight(record, value, other, call)
            if flow.suspect is not None:
                call.suspect = call.suspect or flow.suspect
            self._learn(call, value, flow._replace(error=flow.error and weight_error(flow.error, value.content, record)))
            return None
        is_new = (value.content, other.content) not in self._at_edges
        flow = self._edge(outer, call, value, other, at_input=True)
        if flow.suspect is not None:
            call.inherited = call.inherited or flow.suspect
            keeper = outer if outer.record is not None else call
            keeper.suspect = keeper.suspect or (flow.suspect if is_new else None)
        if is_new and outer.record is not None:
            self._learn(outer, value, flow, other)
        self._learn(call, value, flow, other)
        if call.is_backward:
            call.arriving = max(call.arriving, self._measured.norm(value.content, other.content))
        return flow

    def _learn(self, call: ModuleCall, value: Value, flow: Flow, other: Value | None = None) -> None:
        """A call's own code can read this value from now on."""
        if flow.error > call.error:
            call.error = flow.error
            call.traced = max(call.traced, flow.error)
        call.flip = call.flip or flow.flip
        if other is None or value.content in self._leftovers:
            return
        if is_discrete(value.content.line.dtype):
            call.rerouted |= flow.flip is not None and flow.error > 0
        elif (distance := self._distances.between(value.content, other.content)) is None:
            call.complete &= value.content.summary.nan_count is not None or value.status == fmt.UNINITIALISED
        elif flow.is_noise:
            call.noise = max(call.noise, distance.absolute)
        elif not call.is_backward and value.content.line.shape:
            call.values.append(value.content)

    def _close(self, call: ModuleCall) -> None:
        pair, outer = call.pair, call.outer
        assert pair is not None and outer is not None
        record, made, widest = pair.target, [], 0.0
        for value, other in pair.outputs:
            if value is None or other is None:
                continue
            name = calls.gradient_owner(record, value) if call.is_backward else None
            if name is not None:
                widest = max(widest, self._gradient(call, name, value, other))
                continue
            flow = self._edge(call, call, value, other, at_input=False)
            made.append((value, other, flow))
            if value.role == "buffer" and (name := value.name):
                self.drift.tensors[name] = flow.error
                self.drift.written.add(name)
            if not is_discrete(value.content.line.dtype) and not flow.is_noise and not value.written:
                widest = max(widest, self._resolution(call, value, other))
        for value, other, flow in made:
            if not (value.written and value.role == "buffer"):
                self._learn(outer, value, flow, other)
            if flow.suspect is not None and outer.record is not None:
                outer.suspect = outer.suspect or flow.suspect
            if outer.record is None and not call.is_backward:
                self._root_result(record, value, other, flow)
        if not (made and call.complete):
            outer.complete &= outer.record is None or (call.complete and not record.outputs)
            if not any(flow.hops == 0 and (v.content, o.content) in self._outcomes for v, o, flow in made):
                outer.error, outer.traced = max(outer.error, call.error), max(outer.traced, call.traced)
                outer.hops = max(outer.hops, call.hops) + rounding.HOPS_OF_MODULE * (not call.complete)
                widest = math.inf if not call.complete and not call.is_backward else widest
        if call.is_backward:
            self._gradients.note_call(record.module, call)
        elif call.has_children or any(map(calls.is_object, record.line.arguments.values())):
            self.drift.modules[record.module] = max(self.drift.modules.get(record.module, 0.0), call.error)
        if record.line.returned:
            self._plain(pair, call, call.error + call.unit)
        if widest:
            self.judgement.resolutions[record.module, record.line.call, record.line.phase] = widest

    def _resolution(self, call: ModuleCall, value: Value, other: Value) -> float:
        """The largest error that would have passed in this result."""
        outcome = self._outcomes.get((value.content, other.content))
        if outcome is None or outcome.kind is Kind.UNCHECKED:
            return 0.0 if value.content in self._leftovers or value.status == fmt.UNINITIALISED else math.inf
        expected = self._expected(call, value)
        norm = expected.floor and self._measured.norm(value.content, other.content)
        allowed = rounding.allowance(expected)[0] + (expected.floor / norm if norm else 0.0)
        return max(allowed, outcome.allowed if outcome.allowed < math.inf else 0.0)

    def _root_result(self, record: Record, value: Value, other: Value, flow: Flow) -> None:
        if len(value.shape) > 1 and not is_discrete(value.dtype):
            self.drift.scores = value.content, other.content
        matters = flow.error > (0.0 if is_discrete(value.dtype) else rounding.FLIP_MATTERS)
        if flow.flip is not None and matters and calls.is_root(record):
            self._report(flow.flip)

    # Values at edges

    def _expected(self, maker: ModuleCall, value: Value) -> Expected:
        error, hops = maker.error, maker.hops
        if not maker.complete:
            traced = self._flows.get(value.content)
            error, hops = traced[:2] if traced is not None else (maker.traced, hops)
        if maker.record is not None and not maker.is_backward:  # it may keep a cache, with the errors of earlier calls
            error = max(error, self.drift.modules.get(maker.record.module, 0.0))
            maker.unit = self._unit(maker.record.module, error, maker.pair is not None and maker.pair.same_operators)
        return maker.expected(self._precision, value.content, error, hops)

    def _unit(self, module: str, error: float, is_alike: bool) -> float:
        """Where both runs quantise alike, only the elements that their error carries over a step come to differ."""
        unit, coarse = self._precision.unit, self._precision.quantised.get(module)
        if coarse is None:
            return unit
        return max(unit, min(coarse, math.sqrt(coarse * (error + unit))) if is_alike else coarse)

    def _edge(self, maker: ModuleCall, call: ModuleCall, value: Value, other: Value, at_input: bool) -> Flow:
        """Judges a value that `maker`'s own code made, and that `call` is given or gives."""
        record, key = call.record, (value.content, other.content)
        assert record is not None
        traced = self._flows.get(value.content, CLEAN)
        is_new = key not in self._at_edges
        self._at_edges.add(key)
        self._settled.add(value.content)
        if not is_new and (traced.suspect is None or at_input):
            return traced
        distance = self._measure(record, value, other)
        is_outcome = not at_input and maker.outer is not None and maker.outer.record is None
        if is_outcome and is_reshaped(*key) and not value.written:
            distance = OTHER_SHAPE
        if distance is None:
            return self._unmeasured(maker, record, value, other, traced, at_input)
        if distance.identical:
            return CLEAN
        if self._is_leftovers(call, value, other, distance, at_input):
            self._leftovers.add(value.content)
            self._outcomes[key] = Outcome(Kind.WITHIN, "leftovers in unused slots", distance.symmetric, math.inf)
            return CLEAN
        is_real = not is_discrete(value.content.line.dtype) or record.module in self._precision.quantised
        if call.only_noise and not at_input and not distance.special:
            return self._accept(value, other, Outcome(Kind.WITHIN, NOISE, distance.symmetric, math.inf), None)
        if is_real or distance.special or not distance.absolute:
            outcome = self._weigh(record, value, other, distance, self._expected(maker, value))
        else:
            outcome = Outcome(Kind.OVER, "", distance.symmetric)
        finding = None
        if outcome.kind is not Kind.WITHIN or self._measured.exact or maker.pair is not None:
            finding = self._objection(maker, call, value, other, distance, outcome, at_input)
        if self._measured.exact and finding is not None:
            return self._demand_bits(traced.suspect or finding, outcome, value, other)
        suspect = traced.suspect
        if suspect is not None and suspect.certain and not _is_absorbed(suspect, distance):
            if not at_input or suspect.evidence is Evidence.COLLECTIVE or self._has_effect(maker, call, distance):
                return self._blame(suspect, value, other, distance)
        if finding is None:
            if not maker.is_backward and maker.error and is_real and maker.shows_step(*key):
                maker.step_error = maker.error
            return self._accept(value, other, outcome, maker.flip or traced.flip)
        if not is_real and not finding.distance.special and (not at_input or self._has_effect(maker, call, distance)):
            if (flow := self._choice_at_edge(maker, finding, traced)) is not None:
                return flow
        return self._settle(maker, call, finding, outcome, traced)

    def _objection(
        self,
        maker: ModuleCall,
        call: ModuleCall,
        value: Value,
        other: Value,
        distance: Distance,
        outcome: Outcome,
        at_input: bool,
    ) -> Finding | None:
        """A finding, if the error is too large, or if the two modules are set up differently."""
        pair, evidence = maker.pair, Evidence.ERROR
        is_set_otherwise = pair is not None and pair.target.line.arguments != pair.reference.line.arguments
        if pair is not None and is_set_otherwise and not (pair.same_operators and value.content.replaces is None):
            if not (maker.inherited or maker.rerouted) and decisive_settings(pair.target, pair.reference, self._least):
                evidence = Evidence.SETTING
        if evidence is Evidence.ERROR and outcome.kind is Kind.WITHIN and not self._measured.exact:
            return None
        assert call.record is not None
        if is_reshaped(value.content, other.content):
            distance = OTHER_SHAPE
        finding = self._finding(call.record, (value, other), distance, outcome, maker.error)
        finding.at_input, finding.evidence = at_input, evidence
        finding.doubt = finding.doubt if evidence is Evidence.ERROR else None
        if value.status == fmt.UNVERIFIED and value.content.replaces is None and _is_filled_by_index(value.content):
            finding.doubt = Doubt.UNINITIALISED
        return finding

    def _settle(self, maker: ModuleCall, call: ModuleCall, finding: Finding, outcome: Outcome, traced: Flow) -> Flow:
        """Reports a difference at an edge, or holds it as a suspect where a later edge may show that it is harmless."""
        value, other, distance = finding.value, finding.other, finding.distance
        assert value is not None and other is not None and maker.record is not call.outer
        if (flow := self._in_padding(maker, finding)) is not None:
            return flow
        accounted = Flow(maker.error, flip=maker.flip)
        is_shape, inner = distance.special is Special.SHAPE, maker.suspect
        given = [each.distance for each in (inner, maker.inherited) if each is not None]
        if given and rounding.is_gross(distance) and not any(d.special or rounding.is_gross(d) for d in given):
            if all(each is None or each.doubt is Doubt.PADDING for each in (inner, maker.inherited)):
                return self._blame(finding, value, other, distance)
        if finding.at_input:
            if is_shape:
                self._note_rerouting(maker, finding)
            finding.doubt = Doubt.REROUTED if maker.rerouted and finding.evidence is Evidence.ERROR else finding.doubt
            is_guess = call.pair is not None and not call.pair.certain
            earlier = (inner or maker.inherited) if maker.record is not None else None
            may_be_harmless = is_shape or is_guess or earlier or finding.doubt not in (None, Doubt.WIDE)
            if may_be_harmless or not self._has_effect(maker, call, distance):
                return self._hold(value, other, earlier or finding, accounted)
            return self._blame(finding, value, other, distance)
        is_outcome = maker.outer is None or maker.outer.record is None
        if not is_outcome and (maker.inherited or finding.doubt in (Doubt.PADDING, Doubt.UNINITIALISED)):
            return self._hold(value, other, maker.inherited or inner or finding, accounted)
        if inner is not None and inner.doubt in (Doubt.PADDING, Doubt.UNINITIALISED) and not is_outcome:
            return self._hold(value, other, inner, accounted)
        # Other shapes or another order inside are allowed, so that only the result's own difference is a finding.
        is_origin = inner is not None and (is_shape or inner.distance.special is not Special.SHAPE or inner.record is call.record)
        if inner is not None and is_origin and inner.doubt is not Doubt.REROUTED and distance.special is not Special.NONFINITE:
            finding = inner
        return self._blame(finding, value, other, distance)

    def _unmeasured(
        self, maker: ModuleCall, record: Record, value: Value, other: Value, traced: Flow, at_input: bool
    ) -> Flow:
        if (value.status == fmt.UNINITIALISED) != (other.status == fmt.UNINITIALISED) and not at_input:
            finding = Finding(record, value, other, Distance(1.0, 1.0, 1.0), maker.error, time=self._time)
            return self._blame(finding, value, other, finding.distance)
        if traced.suspect is not None and traced.suspect.certain:
            self._report(traced.suspect)
        if value.content in self._flows:
            return traced._replace(suspect=None)
        return Flow(0.0 if calls.is_measured(value) else maker.error, maker.hops + 1, flip=maker.flip)

    def _has_effect(self, maker: ModuleCall, call: ModuleCall, distance: Distance) -> bool:
        """Whether an input that differs leaves more than a trace in the results of the call around it."""
        pair = maker.pair or call.pair
        assert pair is not None
        found = [a and b and self._distances.between(a.content, b.content) for a, b in pair.outputs]
        trace = rounding.NO_EFFECT * min(distance.symmetric, 1.0)
        return not found or not all(each and each.symmetric <= trace for each in found)

    def _is_leftovers(self, call: ModuleCall, value: Value, other: Value, distance: Distance, at_input: bool) -> bool:
        """Whether it is a cache or an `out` argument that held unrelated values before the call wrote to it."""
        pair = call.pair
        assert pair is not None
        if not at_input:
            before = [v.content for v, _ in pair.inputs if v and v.path == value.path and v.written]
            has_other_result = any(v and not v.written for v, _ in pair.outputs)
            return value.written and has_other_result and not self._leftovers.isdisjoint(before)
        if len(value.shape) < 2 or value.role == "parameter" or not rounding.is_leftovers(distance):
            return False
        if any(v.content.replaces is value.content for v in pair.target.outputs) or fmt.UNINITIALISED in (value.status, other.status):
            return True
        return value.written and other.written and any(v.written and v.path == value.path for v in pair.target.outputs)

    def _in_padding(self, maker: ModuleCall, finding: Finding) -> Flow | None:
        """Accepts a value that differs in its padded rows alone. If that cannot be told, the finding gets a doubt."""
        value, other, root = finding.value, finding.other, finding.record.line.root
        assert value is not None and other is not None
        forward = maker.forward or maker
        may_begin = forward.has_mask and (forward.attends or not forward.has_children)
        if finding.evidence is not Evidence.ERROR or finding.distance.special in (Special.SHAPE, Special.MASK):
            return None
        if not (may_begin or root in self._padded):
            return None
        padding = self._measured.padding
        distance = padding.real_rows(root, value.content, other.content)
        if distance is not None:
            outcome = self._weigh(finding.record, value, other, distance, self._expected(maker, value))
            if outcome.kind is Kind.WITHIN:
                self._padded.add(root)
                return self._accept(value, other, outcome._replace(why="padded rows are left out"), maker.flip)
        elif (root in self._padded or padding.has_rows_without_keys(root)) and not rounding.is_gross(finding.distance):
            self._padded.add(root)
            finding.doubt = Doubt.PADDING
            self.judgement.unsettled[finding.record] = None
        return None

    # Choices

    def _flip(self, finding: Finding, error: float, width: int | None = None, is_fair: bool | None = None) -> Flow | None:
        """Accepts integers that differ in no more places than scores that are `error` off would make them."""
        value, other = finding.value, finding.other
        assert value is not None and other is not None
        size, shape = value.content.size, value.shape
        count = rounding.count_flips(value.content, other.content, finding.distance)
        width = width or (shape[-1] if len(shape) > 1 else 1)
        is_many = count > rounding.flips_explained(error, size, width)
        if (is_many or is_fair is False) and other.content not in self._measured.noise:
            finding.evidence = Evidence.CHOICE
            finding.detail = f"{count:,.0f} of {size:,}"
            return None
        finding.evidence, finding.doubt = Evidence.FLIP, None
        self.judgement.is_rerouted = True
        outcome = Outcome(Kind.WITHIN, "a choice that rounding flipped", min(1.0, math.sqrt(2 * count / size)), 1.0)
        return self._accept(value, other, outcome, finding)

    def _choice_at_edge(self, maker: ModuleCall, finding: Finding, traced: Flow) -> Flow | None:
        value, other = finding.value, finding.other
        assert value is not None and other is not None
        if maker.record is None and not maker.is_backward:  # the model is given other tokens
            flip = traced.flip if traced.flip is not None and traced.error else None
            return self._blame(flip or finding, value, other, finding.distance)
        if maker.rerouted and maker.flip is not None:
            outcome = Outcome(Kind.WITHIN, "it follows from a flipped choice", maker.error, 1.0)
            return self._accept(value, other, outcome, maker.flip)
        if finding.evidence is not Evidence.ERROR or not maker.values or maker.inherited:
            return None
        return self._flip(finding, maker.choice_error())

    def _note_rerouting(self, maker: ModuleCall, finding: Finding) -> None:
        """A child that is given a few rows more or fewer shows a flip that no edge holds, as an expert does."""
        assert finding.value is not None and finding.other is not None
        mine, theirs = finding.value.shape, finding.other.shape
        if not (mine and theirs and mine[1:] == theirs[1:] and maker.values and maker.record) or maker.is_backward:
            return
        tokens, moved = maker.values[0].size // max(1, maker.values[0].line.shape[-1]), abs(mine[0] - theirs[0])
        if tokens and moved <= rounding.flips_explained(maker.choice_error(), tokens, 2) and maker.error:
            flip = Finding(**vars(finding) | {"evidence": Evidence.FLIP, "doubt": None})
            maker.rerouted, maker.flip = True, maker.flip or flip
            self.judgement.is_rerouted = True
            maker.hops = max(maker.hops, rounding.HOPS_PER_UNIT * 2 * moved / tokens / maker.unit**2)

    # Parameters, their gradients and their updates

    def _weight(self, record: Record, value: Value, other: Value, call: ModuleCall | None) -> Flow:
        if (value.content, other.content) in self._outcomes:
            return self._flows.get(value.content, CLEAN)
        distance = self._measure(record, value, other)
        if distance is None or distance.identical:
            return self._flows.get(value.content, CLEAN)
        if call is not None and self._is_leftovers(call, value, other, distance, at_input=True):
            self._leftovers.add(value.content)
            self._at_edges.add((value.content, other.content))
            self._outcomes[value.content, other.content] = Outcome(Kind.WITHIN, "leftovers in unused slots", 2, math.inf)
            return CLEAN
        outcome = self._gradients.weigh_weight(value, other, distance)
        if outcome.kind is not Kind.WITHIN and other.content in self._measured.noise:
            outcome = self._weigh(record, value, other, distance, Expected("", 0.0, 0.0))
        is_narrowed = value.role == "buffer" and self._precision.same_weights and value.dtype != other.dtype
        is_narrowed &= distance.absolute > 0 and outcome.kind is Kind.WITHIN and not value.written
        if outcome.kind is Kind.WITHIN and not (is_narrowed or self._measured.exact):
            return self._accept(value, other, outcome, None)
        finding = self._finding(record, (value, other), distance, outcome, 0.0)
        finding.at_input, finding.certain, finding.parameter = True, True, value.name
        finding.evidence = Evidence.NARROWED if is_narrowed else Evidence.ERROR
        if self._measured.exact:
            return self._demand_bits(finding, outcome, value, other)
        if call is None or self._has_effect(call, call, distance):
            return self._blame(finding, value, other, distance) if call else self._hold(value, other, finding, CLEAN)
        return self._hold(value, other, finding, CLEAN)

    def _gradient(self, call: ModuleCall, name: str, value: Value, other: Value) -> float:
        """Judges a call's share of a parameter's gradient, or the `.grad` that sums them. Returns what would pass."""
        record, key = call.record, (value.content, other.content)
        assert record is not None
        if not value.written and self._gradients.is_shared_cast(name, call):
            self._outcomes.setdefault(key, _HELD)
            return 0.0
        traced = self._flows.get(value.content, CLEAN)
        if key in self._at_edges and self._outcomes.get(key, _HELD) is not _HELD:
            self._gradients.note(name, value, self._distances.between(*key), traced.error, traced.is_noise)
            return 0.0
        self._at_edges.add(key)
        if (distance := self._measure(record, value, other)) is None:
            return 0.0
        expected = self._gradients.expected(call, name, value, other, traced.error if not call.complete else 0.0)
        if distance.identical:
            self._gradients.note(name, value, distance, 0.0, False)
            return rounding.allowance(expected)[0] if value.content.summary.norm else 0.0
        outcome = self._weigh(record, value, other, distance, expected)
        is_noise = self._gradients.is_noise(name) if value.written else call.only_noise
        if is_noise and not distance.special:
            outcome = Outcome(Kind.WITHIN, NOISE, distance.symmetric, math.inf)
        finding = self._finding(record, (value, other), distance, outcome, expected.error - call.unit)
        finding.input_error, finding.parameter = self._gradients.error_of(name) if value.written else call.error, name
        held = self._gradients.held.get(name) if value.written else call.inherited
        if self._measured.exact:
            flow = self._demand_bits(finding, outcome, value, other)
        elif traced.suspect is not None and traced.suspect.certain and not _is_absorbed(traced.suspect, distance):
            flow = self._blame(traced.suspect, value, other, distance)
        elif outcome.kind is Kind.WITHIN:
            flow = self._accept(value, other, outcome, call.flip)
        elif not value.written and (held or call.rerouted or record.line.root in self._padded):
            finding.doubt = Doubt.REROUTED if call.rerouted else Doubt.PADDING
            self._gradients.held[name] = held or finding
            self._hold(value, other, held or finding, CLEAN)
            return 0.0
        else:
            finding.doubt = held.doubt if held is not None and not rounding.is_gross(distance) else finding.doubt
            flow = self._blame(finding, value, other, distance)
        self._gradients.note(name, value, distance, flow.error, flow.is_noise)
        return 0.0 if flow.is_noise else outcome.allowed

    def _update(self, pair: Pair) -> None:
        record = pair.target
        for value, other in pair.inputs:
            if value and other and value.role == "parameter":
                if (flow := self._weight(record, value, other, None)).suspect is not None:
                    self._report(flow.suspect)
        for value, other, outcome, finding in self._gradients.judge_update(pair, self._least, self._measure):
            traced = self._flows.get(value.content, CLEAN)
            if traced.suspect is not None and traced.suspect.certain and finding is None and outcome.why is not NOISE:
                finding = traced.suspect if outcome.kind is not Kind.EQUAL else None
            if finding is not None and not (self._measured.exact and self.judgement.findings):
                finding.time = self._time
                self._report(finding)
            self._accept(value, other, outcome, None)
            if value.written and (distance := self._distances.between(value.content, other.content)):
                self._flows[value.content] = Flow(min(distance.symmetric, 2.0))
            if value.written and outcome.allowed < math.inf:
                key = (record.module, record.line.id, record.line.phase)
                self.judgement.resolutions[key] = max(self.judgement.resolutions.get(key, 0.0), outcome.allowed)

    # Saved values, and results that are no tensors

    def _saved(self, pair: Pair, call: ModuleCall) -> None:
        record, unknown = pair.target, rounding.unknown_past(call.unit)
        for value, other in pair.inputs:
            if value is None or other is None:
                continue
            key, traced = (value.content, other.content), self._flows.get(value.content)
            if key in self._at_edges and not (traced and traced.suspect):
                continue
            distance = OTHER_SHAPE if is_reshaped(*key) else self._measure(record, value, other)
            if distance is None or distance.identical:
                continue
            past = max(rounding.unknown_past(UNITS.get(each.dtype, 0.0)) for each in (value, other))
            typical = max(call.traced + call.unit, 0.0 if traced else max(unknown, past))
            expected = call.expected(self._precision, value.content, typical - call.unit, traced.hops if traced else 0)
            outcome = self._weigh(record, value, other, distance, expected._replace(rule="its unknown past"))
            if is_discrete(value.dtype) and other.content not in self._measured.noise:
                outcome = Outcome(Kind.OVER, "", distance.symmetric) if distance.absolute else outcome
            finding = self._finding(record, (value, other), distance, outcome, call.error)
            finding.at_input = True
            suspect = traced and (traced.suspect or (traced.flip if outcome.kind is not Kind.WITHIN else None))
            if self._measured.exact:
                flow = self._demand_bits(finding, outcome, value, other)
            elif outcome.kind is not Kind.WITHIN or (suspect and suspect.certain):
                is_origin = suspect and (suspect.certain or suspect.evidence is Evidence.FLIP)
                flow = self._blame(suspect if suspect and is_origin else finding, value, other, distance)
            else:
                flow = self._accept(value, other, outcome, traced and traced.flip)
            self._at_edges.add(key)
            call.traced = max(call.traced, flow.error)
            if call.record is None:
                call.error = max(call.error, flow.error)
        self._plain(pair, call, max(call.traced + call.unit, unknown))

    def _plain(self, pair: Pair, call: ModuleCall, typical: float) -> None:
        allowed = min(rounding.BACKWARD_MARGIN * (typical + self._host_error), rounding.LEAST_CEILING)
        worst = EQUAL
        for detail, distance, is_real in plain_differences(pair.target, pair.reference):
            if is_real and distance.symmetric <= allowed and not self._measured.exact:
                worst = worst if worst.kind is Kind.OVER else Outcome(Kind.WITHIN, "", distance.symmetric, allowed)
                continue
            worst = Outcome(Kind.OVER, "", distance.symmetric, allowed)
            finding = Finding(pair.target, None, None, distance, call.error, evidence=Evidence.PLAIN, detail=detail)
            finding.time = self._time
            if call.rerouted and call.outer is not None and call.outer.record is not None:
                worst = Outcome(Kind.WITHIN, "it follows from a flipped choice", distance.symmetric, math.inf)
            elif not (self._measured.exact and self.judgement.findings):
                self._report(finding)
        self.judgement.plain[pair.target] = worst

    @property
    def _least(self) -> float:
        """The smallest relative difference of a scalar argument that is no rounding."""
        return rounding.SETTING_MARGIN * (self._host_error + min(self._precision.unit, 2.0**-10))

    # Operators

    def _operator(self, record: Record, call: ModuleCall) -> None:
        line, pair = record.line, self._pairs.get(record)
        inputs: Sequence[Port] = pair.inputs if pair else [(value, None) for value in calls.inputs_read(record)]
        given = [(value, other, self._read(record, call, pair, value, other)) for value, other in inputs if value]
        if not call.attends and line.phase == "forward" and attends(line.op) and call.record is not None:
            call.attends = "attention" in line.op or len(record.outputs[0].shape if record.outputs else ()) > 2
        if not record.outputs and line.returned:
            self._to_host(record, _join([flow for _, _, flow in given]))
        groups = _by_position(given, record)
        outputs: Sequence[Port] = pair.outputs if pair else [(value, None) for value in record.outputs]
        incoming = given[0][2] if len(given) == 1 else _join([flow for _, _, flow in given])
        for value, other in outputs:
            if value is None or (value.content in self._settled and value.content in self._flows):
                continue
            operands = given if groups is None else groups[value.path.rpartition(".")[2]] + groups[""]
            flow = incoming if groups is None else _join([flow for _, _, flow in operands])
            if flow.is_noise:
                flow = flow._replace(is_noise=all(f.is_noise or v.content.size == 1 or not v.norm for v, _, f in operands))
            judged = self._result(pair, call, value, other, operands, flow) if pair and other else None
            if judged is None:
                hops = 0 if only_moves(line.op) else 1 if line.op != fmt.REGION else _hops_of_region(record)
                judged = self._flows[value.content] = flow._replace(hops=flow.hops + hops) if hops else flow
            if value.written:
                self._written[record.name] = judged
            if judged.error > call.traced and value.role != "parameter":
                call.traced = judged.error
        if pair is not None and line.phase == "forward" and not only_moves(line.op) and call.record is not None:
            call.hops += pair.certain / 2

    def _read(self, record: Record, call: ModuleCall, pair: Pair | None, value: Value, other: Value | None) -> Flow:
        """The flow of an operator's input, which is judged here if no paired call has made it."""
        content = value.content
        flow = self._flows.get(content)
        if flow is None:
            flow = self._flows[content] = self._inherited(record, call, value)
        if other is not None and pair is not None and pair.certain and (content, other.content) not in self._outcomes:
            if value.role in ("parameter", "buffer") and content.base is None:
                flow = self._weight(record, value, other, None) if content.replaces is None else flow
            if (content, other.content) not in self._outcomes:
                flow = self._first_read(record, call, value, other, flow)
        suspect = flow.suspect
        if suspect is not None and other is not None and self._has_left(suspect, record, value):
            distance = self._distances.between(content, other.content) or suspect.distance
            return self._blame(suspect, value, other, distance)
        flip = flow.flip
        if flip is not None and flow.error and record.parent is None and record.line.call is not None:
            is_given_back = record.line.root != flip.record.line.root and record.line.phase == "forward"
            if is_given_back and is_discrete(content.line.dtype):
                self._report(flip)
        return flow

    def _inherited(self, record: Record, call: ModuleCall, value: Value) -> Flow:
        """What no recorded operator gave can stem from anything in the module so far."""
        content = value.content
        if content.line.status in (fmt.DESTINATION, fmt.UNINITIALISED):
            return CLEAN
        if value.role in ("parameter", "buffer"):
            return Flow(min(self.drift.tensors.get(value.name or "", 0.0), 2.0))
        error = call.traced
        if content.line.carried or record.line.phase == "optimizer":
            error = max(error, self._past.state, self._past.activations)
        elif call.record is None and record.line.phase == "backward":
            error = max(error, self._outside.traced)
        elif call.record is None and calls.is_given(value) and not self._is_filtered:
            error = max(call.error, 0.0 if calls.is_measured(value) else error)
        written = self._written.get(content.producer_name or "", CLEAN)
        if content.line.status == fmt.SKIPPED and calls.is_given(value):  # another tool's dump may hold no inputs
            written = Flow(suspect=self._latest)
        return _join([Flow(error, call.hops * (not call.complete or call.record is None), None, call.flip), written])

    def _region(self, call: ModuleCall, record: Record, value: Value, flow: Flow) -> Expected:
        """For a value that was last compared several operators ago, or whose operators differ between the runs."""
        is_backward = record.line.phase != "forward"
        stand_in = ModuleCall(None, None, None, self._unit(record.module, flow.error, False), False)
        expected = (call if call.record is not None else stand_in).expected(
            self._precision, value.content, flow.error, flow.hops
        )
        if call.record is not None:
            return expected
        spacing = self._precision.gradient_spacing if is_backward else self._precision.spacing
        margin = rounding.BACKWARD_MARGIN if is_backward else rounding.FORWARD_MARGIN
        floor = spacing and rounding.UNDERFLOW_SPACINGS * spacing * math.sqrt(value.content.size)
        gain = self._attention_gains.get((record.line.root, record.module.rpartition(".")[0]), 1.0)
        gain = max(gain, self._attention_gains.get((record.line.root, record.module), 1.0))
        return Expected(expected.rule, expected.error, margin * gain, floor)

    @functools.cached_property
    def _attention_gains(self) -> dict[tuple[int | None, str], float]:
        """Without module records: how much the attention in each module amplifies, by the operands of its operator."""
        gains: dict[tuple[int | None, str], float] = {}
        for record in (each for view in self._measured.views for each in view.records):
            if record.parent is None and record.line.phase == "forward" and "attention" in record.line.op:
                call = ModuleCall(None, None, None, 0.0, False, attends=True)
                call.values = [value.content for value in record.inputs[:2]]
                gains[record.line.root, record.module] = call.attention_gain()
        return gains

    def _first_read(self, record: Record, call: ModuleCall, value: Value, other: Value, flow: Flow) -> Flow:
        distance = self._measure(record, value, other)
        if distance is None or distance.identical:
            if distance is None and value.status == fmt.UNINITIALISED:
                doubt = Finding(record, value, other, Distance(math.inf), at_input=True, doubt=Doubt.UNINITIALISED)
                return flow._replace(suspect=doubt)
            return flow if distance is None else CLEAN
        outcome = self._weigh(record, value, other, distance, self._region(call, record, value, flow))
        if is_discrete(value.dtype) and not distance.special and record.module not in self._precision.quantised:
            if flow.flip is not None and flow.error:
                return self._accept(value, other, Outcome(Kind.WITHIN, "a flipped choice", flow.error, 1.0), flow.flip)
            outcome = Outcome(Kind.OVER, "", distance.symmetric) if distance.absolute else outcome
        finding = self._finding(record, (value, other), distance, outcome, flow.error)
        finding.at_input = True
        if is_reshaped(value.content, other.content):
            finding.distance = OTHER_SHAPE
        return self._pass_on(finding, outcome, flow)

    def _pass_on(self, finding: Finding, outcome: Outcome, incoming: Flow) -> Flow:
        """Accepts a value that agrees, and holds any other under the earliest suspect."""
        value, other, suspect = finding.value, finding.other, incoming.suspect
        assert value is not None and other is not None
        if self._measured.exact:
            return self._demand_bits(finding, outcome, value, other)
        if incoming.is_noise and outcome.kind is not Kind.WITHIN and not finding.distance.special:
            outcome = Outcome(Kind.WITHIN, NOISE, outcome.error, math.inf)
        if suspect is not None and suspect.certain and not _is_absorbed(suspect, finding.distance):
            return self._hold(value, other, suspect, incoming)
        if outcome.kind is Kind.WITHIN:
            return self._accept(value, other, outcome, incoming.flip)
        if suspect is None and finding.doubt in (None, Doubt.WIDE) and not finding.certain:
            if incoming.flip is not None and self._is_rerouted(finding):
                finding.doubt = Doubt.REROUTED
            elif fmt.UNVERIFIED in (value.status, other.status) and _is_filled_by_index(value.content):
                finding.doubt = Doubt.UNINITIALISED
            elif finding.record.parent is None and self._measured.padding.has_rows_without_keys(finding.record.root):
                finding.doubt = None if rounding.is_gross(finding.distance) else Doubt.PADDING
        return self._hold(value, other, suspect or finding, incoming._replace(is_noise=False))

    def _is_rerouted(self, finding: Finding) -> bool:
        """Whether flipped integers have selected or sorted it, since anything before it was compared."""
        unvisited, seen = [finding.record], set()
        while unvisited and len(seen) < 64:
            for value in unvisited.pop().inputs:
                flow, maker = self._flows.get(value.content, CLEAN), value.content.producer
                if flow.flip is not None and flow.error and is_discrete(value.dtype):
                    return True
                if maker is not None and maker not in seen and (flow.hops or calls.is_transparent(maker)):
                    seen.add(maker)
                    unvisited.append(maker)
        return False

    def _result(
        self,
        pair: Pair,
        call: ModuleCall,
        value: Value,
        other: Value,
        operands: list[tuple[Value, Value | None, Flow]],
        incoming: Flow,
    ) -> Flow | None:
        """Judges the result of a paired operator. None if there was nothing to compare."""
        record = pair.target
        distance = self._measure(record, value, other)
        if distance is None or distance.identical:
            return distance and CLEAN
        is_choice = is_discrete(value.content.line.dtype) and record.module not in self._precision.quantised
        is_twin = pair.certain and incoming.suspect is None and not incoming.hops and _is_twin(pair, self._flows)
        if is_twin and not is_choice:
            outcome = self._by_rule(pair, value, other, distance, operands, incoming)
        else:
            outcome = self._weigh(record, value, other, distance, self._region(call, record, value, incoming))
        is_set_otherwise = is_twin and record.line.arguments != pair.reference.line.arguments
        if outcome.kind is Kind.WITHIN and not (is_choice or is_set_otherwise or incoming.suspect or self._measured.exact):
            if incoming.error and base_name(record.line.op) in STEPPING and is_twin:
                call.error = max(call.error, min(outcome.error, outcome.allowed))
            self._note_resolution(record, outcome)
            return self._accept(value, other, outcome, incoming.flip)
        if not pair.certain and (outcome.kind is not Kind.WITHIN or is_choice):
            return None
        finding = self._finding(record, (value, other), distance, outcome, incoming.error)
        is_clear = outcome.error > rounding.CERTAIN_MARGIN * outcome.allowed or outcome.error > rounding.LEAST_CEILING > 4 * outcome.allowed
        is_clear = (is_clear and (incoming.flip is None or rounding.is_gross(distance))) or not incoming.error
        is_clear |= not is_built_in(record.line.op)
        is_sharp = record.line.phase != "optimizer" and not self._padded and not any(f.is_noise for _, _, f in operands)
        finding.certain = is_twin and outcome.kind is Kind.OVER and is_clear and is_sharp
        if attends(record.line.op) and self._measured.padding.has_rows_without_keys(record.root):
            finding.certain &= rounding.is_gross(distance)
        if is_reshaped(value.content, other.content) and outcome.kind is not Kind.WITHIN:
            finding.distance, finding.certain = OTHER_SHAPE, False
        if is_set_otherwise and distance.special is not Special.SHAPE and decisive_settings(record, pair.reference, self._least):
            outcome = Outcome(Kind.OVER, "", outcome.error)
            finding.evidence, finding.certain, finding.doubt, finding.allowed = Evidence.SETTING, True, None, 0.0
        elif record.line.collective is not None:
            finding.evidence, finding.certain = Evidence.COLLECTIVE, outcome.kind is Kind.OVER
        elif is_choice and distance.absolute and not self._measured.exact:
            if (flow := self._choice(call, finding, operands, incoming)) is not None:
                return flow
            outcome, finding.certain = Outcome(Kind.OVER, "", outcome.error), is_twin and not distance.special
            finding.doubt = None
        return self._pass_on(finding, outcome, incoming)

    def _choice(
        self, call: ModuleCall, finding: Finding, operands: list[tuple[Value, Value | None, Flow]], incoming: Flow
    ) -> Flow | None:
        """Accepts integers that follow from a flip, or are one."""
        value, other, record = finding.value, finding.other, finding.record
        assert value is not None and other is not None
        flipped = [flow for given, _, flow in operands if flow.flip and flow.error and is_discrete(given.dtype)]
        if flipped:
            outcome = Outcome(Kind.WITHIN, "it follows from a flipped choice", max(f.error for f in flipped), 1.0)
            return self._accept(value, other, outcome, flipped[0].flip)
        scores = [given.content for given, _, _ in operands if not is_discrete(given.dtype)]
        if incoming.suspect is not None or not (scores or incoming.hops):
            return None
        if finding.distance.special:  # as from `nonzero`
            finding.doubt = Doubt.REROUTED
            return self._hold(value, other, finding, incoming) if incoming.error else None
        error = (incoming.error + self._precision.unit) * max(map(rounding.offset_of, scores), default=1.0)
        if call.record is not None and call.complete and call.values:
            error = min(error, call.choice_error())
        name = base_name(record.line.op)
        if "pool" in name:  # many elements tie, and what it chose is its other result
            call.step_error = max(call.step_error, incoming.error)
            return self._accept(value, other, Outcome(Kind.WITHIN, "ties", incoming.error, math.inf), None)
        if "sort" in name:  # all of a long row may change places, which matters only where the order is used
            finding.doubt = Doubt.REROUTED
            flow = self._flip(finding, error, rounding.WIDEST_CHOICE)
            return flow or self._hold(value, other, finding, incoming._replace(flip=finding))
        is_fair = None
        if name in _CHOOSERS and record.line.arguments.get("dim", -1) in (-1, len(scores[0].line.shape) - 1 if scores else -1):
            given = [(v.content, o.content) for v, o, _ in operands if o and not is_discrete(v.dtype)]
            is_fair = rounding.margins_explain((value.content, other.content), given[0], self._precision.unit) if given else None
        flow = self._flip(finding, error, None if name == "topk" else 1, is_fair)
        if flow is not None and call.record is not None:
            self._learn(call, value, flow, other)
        elif flow is not None and record.line.call is None:
            self.judgement.flips.append(finding)
        return flow

    def _by_rule(
        self,
        pair: Pair,
        value: Value,
        other: Value,
        distance: Distance,
        operands: list[tuple[Value, Value | None, Flow]],
        incoming: Flow,
    ) -> Outcome:
        """Holds an operator's result against the measured errors of its inputs."""
        record, precision = pair.target, self._precision
        unit = self._unit(record.module, incoming.error, True) if precision.quantised else precision.unit
        if record.line.phase == "optimizer":
            unit = max(UNITS.get(value.dtype, unit), UNITS.get(other.dtype, unit))
        spacing = precision.gradient_spacing if record.line.phase == "backward" else precision.spacing
        floor = spacing and rounding.UNDERFLOW_SPACINGS * spacing * math.sqrt(value.content.size)
        typical, margin = incoming.error + unit, rounding.OPERATOR_MARGIN
        if record.line.collective is not None:
            margin = rounding.BACKWARD_MARGIN * rounding.INHERITED_CEILING
        elif distance.symmetric * rounding.SKETCH_SPREAD > min(margin * typical, rounding.LEAST_CEILING) and distance.norm:
            given = [
                self._operand(v, o, flow.error + unit)
                for v, o, flow in operands
                if v.content.summary.norm is not None and not is_discrete(v.dtype)
            ]
            if distance.norm < math.inf and not only_moves(record.line.op):
                absolute = expected_error(record.line.op, given, self._operand(value, other, unit))
                terms, typical = absolute / typical, max(typical, absolute / distance.norm)
                noise = rounding.true_zero(precision, terms) if record.line.phase != "forward" else None
                expected = Expected("the operator's conditioning", typical, margin, floor, noise)
                return self._weigh(record, value, other, distance, expected)
        return self._weigh(record, value, other, distance, Expected("the error of its inputs", typical, margin, floor))

    def _operand(self, value: Value, other: Value | None, error: float) -> Operand:
        norm = self._measured.norm(value.content, other.content) if other else scale(value.content.summary)
        return Operand(value.shape, norm, norm * rounding.peak_share(value.content), error)

    def _note_resolution(self, record: Record, outcome: Outcome) -> None:
        if record.parent is None and outcome.allowed < math.inf and record.line.phase != "optimizer":
            resolutions, key = self.judgement.resolutions, (record.module, record.line.call, record.line.phase)
            resolutions[key] = max(resolutions.get(key, 0.0), outcome.allowed)

    def _has_left(self, suspect: Finding, reader: Record, value: Value) -> bool:
        """Whether a suspect has reached another module call, with no edge on the way that could judge it."""
        if suspect in self._reported:
            return True
        if suspect.certain:
            return _scope(reader) != _scope(suspect.record) and not suspect.at_input
        if suspect.doubt not in (None, Doubt.WIDE) or suspect.distance.special is Special.SHAPE:
            return False
        call = self._calls.get(suspect.record.parent)
        if suspect.record.line.kind != "op" or (call is not None and call.record is not None and call.complete):
            return False
        maker = calls.maker_of(suspect.value.content) if suspect.at_input and suspect.value else suspect.record
        return _scope(reader) != _scope(maker or suspect.record) and reader.line.phase != "optimizer"

    def _to_host(self, record: Record, flow: Flow) -> None:
        self._host_error = max(self._host_error, 1.0 if flow.suspect or self.judgement.findings else flow.error)
        if flow.suspect is not None and (flow.suspect.certain or (record.parent is None and record in self._pairs)):
            self._report(flow.suspect)

    def _last_uses(self) -> None:
        """A suspect counts also where it ends: in a write that outlives the step, or in a result outside the modules."""
        for record, value in last_views(self._records):
            pair = self._pairs.get(record)
            other = next((o for v, o in pair.outputs if v is value), None) if pair else None
            if pair and other and selects_otherwise(value.content, other.content, record, pair.reference):
                if not (self.judgement.findings or self._flows.get(value.content, CLEAN).flip):
                    self._report(Finding(record, value, other, Distance(1.0, 1.0, 1.0), evidence=Evidence.WINDOW))
        if all(flow.suspect is None or flow.suspect in self._reported for flow in self._flows.values()):
            return
        reading = (r for r in self._records if r.line.kind != "op" or not r.outputs or r.outputs[0].content.base is None)
        read = {each for record in reading for value in record.inputs for each in (value.content, value.content.base)}
        lasting = last_writes(self._records)
        for record in self._records:
            for number, value in enumerate(record.outputs if record.line.kind == "op" else ()):
                suspect = self._flows.get(value.content, CLEAN).suspect
                if suspect is None or value.content in read or value.content.base or value.status == fmt.UNINITIALISED:
                    continue
                if value.path == fmt.WRITTEN_PART or value.written:
                    is_measured = (value.status == fmt.MEASURED) or suspect.certain
                    counts = suspect.certain or (record in lasting and is_measured) or record.line.call is None
                    counts &= suspect.certain or record.line.phase != "optimizer"
                else:  # a further result that nothing reads is a by-product, such as attention's logsumexp
                    is_main = number == 0 or "." not in value.path
                    counts = is_main and (suspect.certain or record.parent is None) and record.line.phase != "optimizer"
                if counts and not (suspect.certain and suspect.at_input and value.content in self._leftovers):
                    self._report(suspect)


def _is_absorbed(suspect: Finding, distance: Distance) -> bool:
    return distance.symmetric <= rounding.NO_EFFECT * min(suspect.distance.symmetric, 1.0)


def _is_twin(pair: Pair, flows: Mapping[Content, Flow]) -> bool:
    """Whether the two operators read tensors of the same shapes, and no integers that differ."""
    for value, other in pair.inputs:
        if value is None or other is None or value.content.line.shape != other.content.line.shape:
            return False
        if is_discrete(value.content.line.dtype) and flows.get(value.content, CLEAN).error:
            return False
    return pair.target.line.op != fmt.REGION


def _is_filled_by_index(content: Content) -> bool:
    """Whether an indexed write has filled an unknown part of it, so that the rest may be as `empty` left it."""
    maker = (content.base or content).producer
    return maker is not None and maker.line.kind == "op" and not only_moves(maker.line.op)


def _scope(record: Record) -> tuple[str, int | None, str]:
    return record.module, record.line.call, record.line.phase


def _hops_of_region(region: Record) -> float:
    weights = sum(value.role == "parameter" for value in region.inputs)
    return len(region.line.arguments.get("operators", ())) + rounding.HOPS_OF_MODULE * weights or 1


def _by_position(
    given: list[tuple[Value, Value | None, Flow]], record: Record
) -> dict[str, list[tuple[Value, Value | None, Flow]]] | None:
    """For an operator that works on lists: the operands of each result, by its index. Under "" are those of all."""
    if len(record.outputs) < 2 or not ("foreach" in record.line.op or "_fused_" in record.line.op):
        return None
    groups: dict[str, list[tuple[Value, Value | None, Flow]]] = defaultdict(list)
    for each in given:
        groups[each[0].path.rpartition(".")[2] if "." in each[0].path else ""].append(each)
    return groups
