"""Follows the calls of modules as they open and close, and has each value at their edges judged."""

import functools
import math
from collections import Counter

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.edges import expected_at_edge, judge_edge
from npu_probe.analysis.judge.gradients import Gradients
from npu_probe.analysis.judge.module_call import ModuleCall, has_heads, weight_error
from npu_probe.analysis.judge.outcomes import Kind
from npu_probe.analysis.judge.saved_values import judge_plain
from npu_probe.analysis.judge.state import Flow, State
from npu_probe.analysis.judge.weights import judge_weight
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value


class Modules:
    """The module calls of one step. A call without a partner is part of the own code of the call around it."""

    def __init__(self, state: State, gradients: Gradients) -> None:
        self._state, self._gradients, self._measured = state, gradients, state.measured
        self._pairs, unit = state.measured.pairing.pairs, state.measured.precision.unit
        self.calls: dict[Record | None, ModuleCall] = {}
        self.settled: set[Content] = set()  # judged at an edge, which may come before the operator that made it
        self._late: dict[ModuleCall, list[Port]] = {}  # gradients that a call will be given later
        self.is_filtered = any(v.header.config.get(key) for v in self._measured.views for key in ("include", "exclude"))
        hops, error = thresholds.HOPS_OF_MODEL * self.is_filtered, state.past.activations
        self.outside = ModuleCall(None, None, unit, False, error=error, traced=error, hops=hops)
        self.outside_backward = ModuleCall(None, None, unit, True, self.outside, hops=hops)

    def around(self, record: Record) -> ModuleCall:
        """The call whose own code a record belongs to, which has by then been given all its inputs so far."""
        call = self._open(record.parent, record)
        if self._late:
            self._take_late(record)
        return call

    def close(self, record: Record) -> None:
        """Judges the results of a paired module call, and hands them to the call around it."""
        state, call = self._state, self._open(record, record)
        made: list[tuple[Value, Value, Flow]] = []
        widest = 0.0
        for value, other in call.paired.outputs:
            if value is None or other is None:
                continue
            if call.is_backward and (name := calls.gradient_owner(record, value)) is not None:
                widest = max(widest, self._gradients.judge(call, name, value, other))
                continue
            self.settled.add(value.content)
            is_own = (value.content, other.content) not in state.at_edges  # and not a child's, handed on
            flow = judge_edge(state, call, call, value, other)
            made.append((value, other, flow))
            if value.role == "buffer" and (name := value.name):
                state.drift.tensors[name] = flow.error
                state.drift.written.add(name)
            if not (is_discrete(value.content.line.dtype) or flow.is_noise or value.written):
                widest = max(widest, self._resolution(call, value, other, is_own))
            elif value.content in state.leftovers and not call.paired.same_operators:
                widest = math.inf  # what it wrote among them shows only in its other results
        if not self._hand_on(call, made) and not (call.complete or call.is_backward):
            widest = math.inf
        if call.is_backward:
            self._gradients.note_call(call)
        elif call.has_children or any(map(calls.is_object, record.line.arguments.values())):
            state.drift.modules[record.module] = max(state.drift.modules.get(record.module, 0.0), call.error)
        if record.line.returned:
            judge_plain(state, call.paired, call, call.error + call.unit)
        if widest:
            state.note_resolution((record.module, record.line.call, record.line.phase), widest)

    def learn(self, call: ModuleCall, value: Value, flow: Flow, other: Value | None = None) -> None:
        """A call's own code can read this value from now on."""
        if flow.error > call.error:
            call.error = flow.error
            call.traced = max(call.traced, flow.error)
        call.flip = call.flip or flow.flip
        if other is None or value.content in self._state.leftovers:
            return
        if flow.error > call.activation_error:
            call.activation_error = flow.error
        if is_discrete(value.content.line.dtype):
            call.rerouted |= flow.flip is not None and flow.error > 0
        elif (distance := self._measured.distances.between(value.content, other.content)) is None:
            call.complete &= all(v.nan_count is not None or v.status == fmt.UNINITIALISED for v in (value, other))
        elif flow.is_noise:
            call.noise = max(call.noise, distance.absolute)
        elif not call.is_backward and value.content.line.shape:
            call.values.append(value.content)

    # Opening

    def _open(self, module: Record | None, inner: Record) -> ModuleCall:
        """A module's record comes after those inside it, but its inputs were there before them."""
        if module is None:
            if inner.line.phase != "backward":
                return self.outside
            self.outside_backward.error = max(self.outside_backward.error, self.outside.error)
            return self.outside_backward
        if (call := self.calls.get(module)) is not None:
            return call
        outer = self._open(module.parent, module)
        if (pair := self._pairs.get(module)) is None:
            self.calls[module] = outer
            return outer
        call = self.calls[module] = self._begin(pair, outer)
        ports, late = pair.inputs, []
        if call.is_backward and len(ports) > 1:  # the gradient of an intermediate result arrives midway
            ports = sorted(filter(all, ports), key=_arrival)
            ports, late = ports[:1], ports[1:]
        flows = [flow for port in ports if (flow := self._take(call, outer, port)) is not None]
        if late:
            self._late[call] = late
        call.only_noise = call.is_backward and bool(flows) and not late and all(flow.is_noise for flow in flows)
        if not call.complete:
            call.error, call.hops = max(call.error, outer.error), max(call.hops, outer.hops)
            call.traced, call.flip = max(call.traced, outer.traced), call.flip or outer.flip
        return call

    def _begin(self, pair: Pair, outer: ModuleCall) -> ModuleCall:
        record, is_backward = pair.target, pair.target.line.phase == "backward"
        call = ModuleCall(pair, outer, self._measured.precision.unit, is_backward)
        outer.has_children = True
        if (following := self._measured.following) is not None and following.covers(pair):
            call.is_followed, call.has_drawn = True, following.drew_in(pair)
        if self._unpaired:
            call.hops = thresholds.HOPS_OF_MODULE * (self._unpaired[record] + self._unpaired[pair.reference])
        if record.line.flags or pair.reference.line.flags:
            call.complete = not (calls.in_graph(record) or calls.in_graph(pair.reference))
            is_opaque = "compiled" in (*record.line.flags, *pair.reference.line.flags) and call.complete
            call.hops += thresholds.HOPS_OF_MODEL * is_opaque
        if not is_backward:
            matrices = sum(v.role == "parameter" and len(v.content.line.shape) > 1 for v in record.inputs)
            call.hops += thresholds.HOPS_OF_MATRIX * matrices or thresholds.HOPS_OF_MODEL * self.is_filtered
            call.attends = has_heads(record)
            call.loss = next((v.content.summary.norm for v in record.outputs if v.content.line.shape == ()), None)
        elif (forward := self.calls.get(record.forward)) and forward.pair and forward.pair.target is record.forward:
            call.forward, call.error, call.traced, call.hops = forward, forward.error, forward.traced, forward.hops
            call.activation_error = forward.activation_error
            call.flip, call.rerouted, call.unit = forward.flip, forward.rerouted, forward.unit
        else:  # its forward pass was not recorded, or lies in another step
            call.error = max(self._state.past.activations, rounding.unknown_past(call.unit))
            call.attends = True
        return call

    @functools.cached_property
    def _unpaired(self) -> Counter[Record]:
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
            outer = call.outer or self.outside_backward
            while ports and (record is call.paired.target or _arrival(ports[0]) <= now):
                outer.error = max(outer.error, call.error)  # it may sum what came from inside
                self._take(call, outer, ports.pop(0), is_late=True)
            if not ports:
                del self._late[call]

    def _take(self, call: ModuleCall, outer: ModuleCall, port: Port, is_late: bool = False) -> Flow | None:
        """Judges an input of a module, and lets the call know of it. Returns the flow of an activation."""
        state, (value, other), record = self._state, port, call.paired.target
        if (either := value or other) and "mask" in either.path and either.role == "activation":
            call.has_mask = True
        if value is None or other is None:
            call.complete &= not (either and either.status == fmt.FUSED)
            return None
        if value.role in ("parameter", "buffer") and value.content not in state.leftovers:
            flow = judge_weight(state, record, value, other, call.pair)
            call.suspect = call.suspect or flow.suspect
            error = flow.error and weight_error(flow.error, value.content, record)
            self.learn(call, value, Flow(error, flip=flow.flip))
            return None
        is_new = (value.content, other.content) not in state.at_edges
        self.settled.add(value.content)
        flow = judge_edge(state, outer, call, value, other, is_late)
        if flow.suspect is not None:
            call.inherited = call.inherited or flow.suspect
            keeper = outer if outer.pair is not None else call
            keeper.suspect = keeper.suspect or (flow.suspect if is_new else None)
        if is_new and outer.pair is not None:
            self.learn(outer, value, flow, other)
        self.learn(call, value, flow, other)
        if call.is_backward:
            call.arriving = max(call.arriving, self._measured.norm(value.content, other.content))
        return flow

    # Closing

    def _hand_on(self, call: ModuleCall, made: list[tuple[Value, Value, Flow]]) -> bool:
        """Lets the outer call know of a call's results. If none was measured, it inherits the call's own errors."""
        outer, record = call.outer or self.outside, call.paired.target
        for value, other, flow in made:
            if not (value.written and value.role == "buffer"):
                self.learn(outer, value, flow, other)
            if outer.pair is not None:
                outer.suspect = outer.suspect or flow.suspect
            elif not call.is_backward:
                self._note_model_result(record, value, other, flow)
        if made and call.complete:
            return True
        outer.complete &= outer.pair is None or (call.complete and not record.outputs)
        if any(flow.hops == 0 and (v.content, o.content) in self._state.outcomes for v, o, flow in made):
            return True
        outer.error, outer.traced = max(outer.error, call.error), max(outer.traced, call.traced)
        outer.hops = max(outer.hops, call.hops) + thresholds.HOPS_OF_MODULE * (not call.complete)
        return False

    def _note_model_result(self, record: Record, value: Value, other: Value, flow: Flow) -> None:
        if len(value.shape) > 1 and not is_discrete(value.dtype):
            self._state.drift.scores = value.content, other.content
        matters = flow.error > (0.0 if is_discrete(value.dtype) else thresholds.FLIP_MATTERS)
        if flow.flip is not None and matters and calls.is_root(record):
            self._state.report(flow.flip)

    def _resolution(self, call: ModuleCall, value: Value, other: Value, is_own: bool) -> float:
        """The largest error that would have passed in this result."""
        outcome = self._state.outcomes.get((value.content, other.content))
        if outcome is None or outcome.kind is Kind.UNCHECKED:
            return 0.0 if value.content in self._state.leftovers or value.status == fmt.UNINITIALISED else math.inf
        if is_own and outcome.kind is Kind.WITHIN and outcome.allowed < math.inf:
            return outcome.allowed
        expected = self._state.tolerated(expected_at_edge(self._state, call, value, other))
        norm = expected.floor and self._measured.norm(value.content, other.content)
        allowed = rounding.allowance(expected)[0] + (expected.floor / norm if norm else 0.0)
        return max(allowed, outcome.allowed if outcome.allowed < math.inf else 0.0)


def _arrival(port: Port) -> int:
    """Values are numbered in the order in which they were measured."""
    return port[0].content.line.id if port[0] else -1
