"""Judges the gradients of parameters: each call's share, the `.grad` that sums them, and what an optimizer is given."""

import functools
import math
from collections import Counter
from dataclasses import dataclass

from npu_probe.analysis import thresholds
from npu_probe.analysis.distance import Distance
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.module_call import ModuleCall
from npu_probe.analysis.judge.outcomes import EQUAL, Doubt, Finding, Kind, Outcome, only_noise
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.judge.state import CLEAN, HELD, UNRELATED, Flow, State, confirms
from npu_probe.storage.records import Content, Value


@dataclass
class _Gradient:
    """What was measured of one parameter's gradient in this step."""

    error: float = 0.0
    absolute: float = 0.0  # summed over the shares so far
    is_noise: bool = True
    attends: bool = False  # it belongs to an attention module, or to a child of one
    last: Content | None = None


def is_vector(value: Value) -> bool:
    return sum(size > 1 for size in value.shape) <= 1


def carried_error(error: float, is_noise: bool) -> float:
    """A gradient's error as its update inherits it. `UNRELATED` is kept for one that is nothing but rounding."""
    return UNRELATED if is_noise else min(error, 0.95 * UNRELATED)


def _length_gain(call: ModuleCall, gradient: Value) -> float:
    """How much more a kernel rounds for the number of rows that it sums, if it does so in the gradient's own dtype."""
    given = next((value.content for value in call.paired.target.inputs if value.shape), None)
    width = gradient.content.size if is_vector(gradient) or given is None else given.line.shape[-1]
    return max(1.0, math.sqrt(given.size / (width or 1) / thresholds.SUMMED_ROWS)) if given else 1.0


class Gradients:
    """The gradients of one step. It learns from each what to expect of the sums that follow."""

    def __init__(self, state: State) -> None:
        self._state, self._measured = state, state.measured
        self._known: dict[str, _Gradient] = {}
        self._held: dict[str, Finding] = {}  # by parameter: a suspect that a share of its gradient stems from
        self._arriving: dict[str, float] = {}  # by module: the norm of the largest gradient that it was given
        self._largest: dict[ModuleCall, float] = {}  # the same for its results
        self._worst = 0.0  # the error of any module call in backward
        self._lost: Finding | None = None  # the largest `.grad` that was taken for nothing but rounding
        self._squared_errors = self._squared_norms = 0.0  # over all `.grad`s

    def note_call(self, call: ModuleCall) -> None:
        """Takes note of a module's backward call that has ended."""
        module = call.paired.target.module
        self._worst = max(self._worst, call.error, call.traced * (not call.complete))
        self._arriving[module] = max(self._arriving.get(module, 0.0), call.arriving)

    def judge(self, call: ModuleCall, name: str, value: Value, other: Value) -> float:
        """Judges a call's share of a parameter's gradient, or the `.grad` that sums them. Returns what would pass."""
        state, record, key = self._state, call.paired.target, (value.content, other.content)
        is_sum, traced = value.written, state.flows.get(value.content, CLEAN)
        if not is_sum and self._is_shared_cast(name, call):
            state.outcomes.setdefault(key, HELD)
            return 0.0
        if key in state.at_edges and state.outcomes.get(key, HELD) is not HELD:
            self._note(name, value, self._measured.distances.between(*key), traced.error, traced.is_noise)
            return 0.0
        state.at_edges.add(key)
        if (distance := state.measure(record, value, other)) is None:
            return 0.0
        expected = self._expected(call, name, value, other, 0.0 if call.complete else traced.error)
        if distance.identical:
            self._note(name, value, distance, 0.0, False)
            return rounding.allowance(state.tolerated(expected))[0] if value.content.summary.norm else 0.0
        outcome = state.weigh(record, value, other, distance, expected)
        known = self._known.get(name)
        if (known is not None and known.is_noise if is_sum else call.only_noise) and not distance.special:
            outcome = only_noise(distance.symmetric)
        input_error = call.error if not is_sum else self._worst if known is None else known.error
        finding = state.finding(record, value, other, distance, outcome, input_error)
        finding.parameter = name
        held = self._held.get(name) if is_sum else call.inherited
        if self._measured.exact:
            flow = state.demand_bits(finding, outcome, value, other)
        elif traced.suspect and confirms(distance, traced.suspect):
            flow = state.blame(traced.suspect, value, other, distance)
        elif outcome.kind is Kind.WITHIN:
            flow = state.accept(value, other, outcome, call.flip)
        elif not is_sum and (held or call.rerouted or record.line.root in state.padded):  # the sum will tell
            finding.doubt = Doubt.REROUTED if call.rerouted else Doubt.PADDING
            self._held[name] = held or finding
            state.hold(value, other, held or finding, CLEAN)
            return 0.0
        else:
            finding.doubt = Doubt.RANDOM if call.forward and call.forward.has_drawn else finding.doubt
            finding.doubt = held.doubt if held is not None and not rounding.is_gross(distance) else finding.doubt
            flow = state.blame(finding, value, other, distance)
        self._note(name, value, distance, flow.error, flow.is_noise)
        if is_sum and flow.is_noise and (self._lost is None or distance.norm > self._lost.distance.norm):
            self._lost = finding
        if not is_sum:
            forward = call.forward
            self._known[name].attends |= (
                forward is None or forward.attends or bool(forward.outer and forward.outer.attends)
            )
            # A bias three times as wide as its layer's input is that of queries, keys and values together.
            self._known[name].attends |= bool(forward and forward.values) and _is_triple(value, call)
        return 0.0 if flow.is_noise else outcome.allowed

    def finish(self) -> None:
        """Single gradients may be lost to rounding. If the greater part of all is, nothing has been checked."""
        if self._lost is not None and self._squared_errors > thresholds.LEFTOVERS**2 * self._squared_norms:
            self._lost.doubt = Doubt.UNDERFLOW
            self._state.report(self._lost)

    def weigh_given(self, name: str, value: Value, other: Value, distance: Distance) -> Outcome:
        """The outcome of a gradient as the optimizer gets it.

        Clipping and unscaling multiply all gradients by one factor, which has the error of their total norm.
        """
        if distance.identical:
            return EQUAL
        precision, known = self._measured.precision, self._known.get(name)
        if known is None and (flow := self._state.flows.get(value.content)) is not None:
            return self._weigh_traced(value, other, distance, flow)
        if known is not None and known.is_noise and not distance.special:
            return only_noise(distance.symmetric)
        total = math.sqrt(self._squared_errors / self._squared_norms) if self._squared_norms else 0.0
        floor = precision.underflow(value.content.size) * ("float16" in (value.dtype, other.dtype))
        typical = self.error_of(name) + total + 2 * precision.unit
        expected = Expected("the gradient's own error", typical, thresholds.INHERITED_CEILING, floor)
        return rounding.weigh(
            distance, value.content, self._state.tolerated(expected), self._measured.noise.get(other.content)
        )

    def _weigh_traced(self, value: Value, other: Value, distance: Distance, flow: Flow) -> Outcome:
        """For a gradient that no module's edge has shown, by the operators that made it."""
        judged, precision = self._state.judgement.outcome(value, other), self._measured.precision
        if judged.passed:
            return judged
        if flow.is_noise and not distance.special:
            return only_noise(distance.symmetric)
        typical = flow.error + rounding.roundings(precision.unit, flow.hops)
        floor = precision.underflow(value.content.size, is_gradient=True)
        expected = Expected("the operators that made it", typical, thresholds.BACKWARD_MARGIN, floor)
        return rounding.weigh(
            distance, value.content, self._state.tolerated(expected), self._measured.noise.get(other.content)
        )

    def may_cancel(self, name: str) -> bool:
        """Whether a part of a vector's gradient may be zero in theory, as that of attention's keys is."""
        return name not in self._known or self._known[name].attends

    def error_of(self, name: str) -> float:
        """The error of a parameter's gradient as backward left it, or a guess if that was not seen."""
        known = self._known.get(name)
        return known.error if known else self._worst or rounding.unknown_past(self._measured.precision.unit)

    def _note(self, name: str, value: Value, distance: Distance | None, error: float, is_noise: bool) -> None:
        known, drift = self._known.setdefault(name, _Gradient()), self._state.drift
        absolute = distance.absolute if distance and not distance.special else 0.0
        if value.written:
            known.error, known.absolute, known.is_noise = error, absolute, is_noise
            drift.accumulated[name] = absolute
            self._squared_errors += absolute**2
            self._squared_norms += (distance.norm if distance and distance.norm else value.norm or 0.0) ** 2
        elif known.last is not value.content:
            known.error, known.absolute = max(known.error, error), known.absolute + absolute
            known.is_noise &= is_noise
        known.last = value.content
        drift.gradients[name] = max(drift.gradients.get(name, 0.0), carried_error(error, is_noise))
        drift.state = max(drift.state, error)

    def _expected(self, call: ModuleCall, name: str, value: Value, other: Value, traced: float) -> Expected:
        """A parameter's gradient is a sum over the batch, which can cancel to nothing and keep all its error."""
        precision, norm = self._measured.precision, self._measured.norm(value.content, other.content)
        known, size = self._known.get(name), value.content.size
        error, arriving, margin = call.error, call.arriving, thresholds.BACKWARD_MARGIN
        if value.written:  # other ranks, earlier passes and code that uses the parameter directly have added to it
            error = max(error, traced, self._worst if known is None else known.error)
            arriving = self._arriving_at(name) or self._largest_result(call)
        elif (forward := call.forward) is not None:
            error += rounding.share_that_jumps(forward.step_error, size or 1) / 2 if forward.step_error else 0.0
            arriving *= max(1.0, forward.crest() / thresholds.CREST)
            margin *= forward.attention_gain()
            if call.is_followed and not (error or is_vector(value) or call.has_children or forward.attends):
                margin = min(margin, thresholds.FOLLOWED_BACKWARD / 2 * _length_gain(call, value))  # of twice the norm
            margin *= _length_gain(call, value) if is_vector(value) else 1.0
        typical = error + rounding.roundings(call.unit, call.hops)
        absolute = typical * (max(arriving, norm) if is_vector(value) else 2 * norm)
        if value.written:
            summed = (known.absolute if known else 0.0) + self._state.past.accumulated.get(name, 0.0)
            absolute = max(absolute, min(summed, norm) / thresholds.INHERITED_CEILING)
        # A bias sums the gradients as they are, and a gain sums them times its input.
        factor = call.forward.input_size() if call.forward is not None and "bias" not in name else 1.0
        zero = rounding.true_zero(precision, arriving * min(1.0, factor)) if is_vector(value) else None
        margin *= thresholds.VECTOR_GAIN if is_vector(value) else 1.0
        floor = precision.underflow(size, is_gradient=True)
        return Expected("the error of what it sums", absolute / norm if norm else typical, margin, floor, zero)

    def _arriving_at(self, name: str) -> float:
        while name and not self._arriving.get(name):
            name = name.rpartition(".")[0]
        return self._arriving.get(name, 0.0) if name else 0.0

    def _largest_result(self, call: ModuleCall) -> float:
        """For a compiled graph, which does not show what arrives at each module."""
        if call not in self._largest:
            ports = call.paired.outputs
            self._largest[call] = max(self._measured.norm(a.content, b.content) for a, b in ports if a and b)
        return self._largest[call]

    def _is_shared_cast(self, name: str, call: ModuleCall) -> bool:
        """Autocast casts a weight once for all its calls, so that one of them gets the shares of all."""
        pair = call.forward and call.forward.pair
        flags = (*pair.target.flags, *pair.reference.flags) if pair else ()
        return any(flag.startswith("autocast:") for flag in flags) and self._uses[name] > 1

    @functools.cached_property
    def _uses(self) -> Counter[str | None]:
        forward = (r for r in self._measured.target.records if r.line.kind == "module" and r.line.phase == "forward")
        return Counter(v.name for r in forward if not r.recomputed for v in r.inputs if v.role == "parameter")


def _is_triple(gradient: Value, call: ModuleCall) -> bool:
    return call.forward is not None and gradient.shape == (3 * call.forward.values[0].line.shape[-1],)
