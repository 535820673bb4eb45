"""The rounding of what belongs to a parameter: its value, its gradient and its update."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from npu_probe.analysis.distance import Distance
from npu_probe.analysis.judge import rounding
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.module_call import ModuleCall
from npu_probe.analysis.judge.outcomes import EQUAL, NOISE, Doubt, Evidence, Finding, Kind, Outcome
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.judge.settings import decisive_settings
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import UNITS, is_discrete
from npu_probe.storage.format import GRAD_SCALE
from npu_probe.storage.records import Content, Record, Value

_Measure = Callable[[Record, Value, Value], Distance | None]
_Judged = tuple[Value, Value, Outcome, Finding | None]


@dataclass
class _Gradient:
    """What was measured of one parameter's gradient in this step."""

    error: float = 0.0
    absolute: float = 0.0  # summed over the shares so far
    is_noise: bool = True
    last: Content | None = None


class Gradients:
    """Learns from each gradient that is judged what to expect of the sums and updates that follow. Fills `drift`."""

    def __init__(self, measured: Measured, past: Drift, drift: Drift) -> None:
        self.held: dict[str, Finding] = {}  # by parameter: a suspect that a share of its gradient stems from
        self._measured, self._past, self._drift = measured, past, drift
        self._known: dict[str, _Gradient] = {}
        self._arriving: dict[str, float] = {}  # by module
        self._worst = 0.0  # of any module call in backward
        self._squares = [0.0, 0.0]  # of the errors of all `.grad`s, and of their norms

    # Values

    def weigh_weight(self, value: Value, other: Value, distance: Distance) -> Outcome:
        """A weight was rounded once, and is off by as much more as earlier steps are known to have moved it."""
        unit, name, past = self._measured.precision.unit, value.name or "", self._past
        if is_discrete(value.dtype) and is_discrete(other.dtype) and not past.state:
            return Outcome(Kind.OVER if distance.absolute else Kind.WITHIN, "", distance.symmetric)
        is_rounded_alike = value.dtype == other.dtype and UNITS.get(value.dtype, 0) > UNITS["float32"]
        typical, rule = unit / 8 if is_rounded_alike else unit, "one rounding"
        step = self._measured.target.records[0].step
        known = self._drift.tensors.get(name, 0.0)
        if distance.symmetric <= rounding.WEIGHT_MARGIN * known and known > typical:
            return Outcome(Kind.WITHIN, "earlier updates", distance.symmetric, rounding.WEIGHT_MARGIN * known)
        if not (name in self._drift.written and past.step in (step - 1, step)):
            # An optimizer that divides by the gradient's size turns an error e into one of about its root.
            error = self._drift.gradients.get(name) or max(past.state, past.activations)
            if error >= 2 and not distance.special:
                return Outcome(Kind.WITHIN, NOISE, distance.symmetric, math.inf)
            if error:
                typical, rule = max(typical, 2 * math.sqrt(error)), "updates that were not recorded"
        outcome = rounding.weigh(distance, value.content, Expected(rule, typical, rounding.WEIGHT_MARGIN))
        if outcome.kind is Kind.WITHIN and name:
            self._drift.tensors[name] = outcome.error
        return outcome

    # Gradients

    def note_call(self, module: str, call: ModuleCall) -> None:
        self._worst = max(self._worst, call.error, call.traced * (not call.complete))
        self._arriving[module] = max(self._arriving.get(module, 0.0), call.arriving)

    def note(self, name: str, value: Value, distance: Distance | None, error: float, is_noise: bool) -> None:
        known = self._known.setdefault(name, _Gradient())
        absolute = distance.absolute if distance and not distance.special else 0.0
        if value.written:
            known.error, known.absolute, known.is_noise = error, absolute, is_noise
            self._drift.accumulated[name] = absolute
            self._squares[0] += absolute**2
            self._squares[1] += (distance.norm if distance and distance.norm else value.norm or 0.0) ** 2
        elif known.last is not value.content:
            known.error, known.absolute = max(known.error, error), known.absolute + absolute
            known.is_noise &= is_noise
        known.last = value.content
        self._drift.gradients[name] = max(self._drift.gradients.get(name, 0.0), 2.0 if is_noise else min(error, 1.9))
        self._drift.state = max(self._drift.state, error)

    def error_of(self, name: str) -> float:
        return self._known[name].error if name in self._known else self._worst

    def is_noise(self, name: str) -> bool:
        return name in self._known and self._known[name].is_noise

    def is_shared_cast(self, name: str, call: ModuleCall) -> bool:
        """Autocast casts a weight once for all its calls, so that one of them gets the shares of all."""
        pair = call.forward and call.forward.pair
        flags = (*pair.target.flags, *pair.reference.flags) if pair else ()
        return any(flag.startswith("autocast:") for flag in flags) and self._uses[name] > 1

    @functools.cached_property
    def _uses(self) -> Counter[str | None]:
        forward = (r for r in self._measured.target.records if r.line.kind == "module" and r.line.phase == "forward")
        return Counter(v.name for r in forward if not r.recomputed for v in r.inputs if v.role == "parameter")

    def expected(self, call: ModuleCall, name: str, value: Value, other: Value, traced: float) -> Expected:
        """A parameter's gradient is a sum over the batch, which can cancel to nothing and keep all its error."""
        precision, norm = self._measured.precision, self._measured.norm(value.content, other.content)
        known = self._known.get(name) if value.written else None
        if not value.written:
            error, arriving = call.error, call.arriving
        else:  # other ranks, earlier passes and code that uses the parameter directly have added to it
            error = max(call.error, traced, self._worst if known is None else known.error)
            arriving = self._arriving_at(name) or self._largest(call)
        typical = error + rounding.roundings(call.unit, call.hops)
        if (forward := call.forward) is not None and forward.step_error and not value.written:
            typical += rounding.share_that_jumps(forward.step_error, value.content.size or 1) / 2
        is_vector = sum(size > 1 for size in value.shape) <= 1
        if is_vector and forward is not None and not value.written:
            arriving *= max(1.0, forward.crest() / rounding.CREST)
        absolute = typical * (max(arriving, norm) if is_vector else 2 * norm)
        if value.written:
            summed = (known.absolute if known else 0.0) + self._past.accumulated.get(name, 0.0)
            absolute = max(absolute, min(summed, norm) / rounding.INHERITED_CEILING)
        floor = rounding.UNDERFLOW_SPACINGS * precision.gradient_spacing * math.sqrt(value.content.size)
        noise = rounding.true_zero(precision, arriving) if is_vector else None
        margin = rounding.BACKWARD_MARGIN * (forward.attention_gain() if forward and not value.written else 1.0)
        margin *= rounding.VECTOR_GAIN if is_vector else 1.0
        return Expected("the error of what it sums", absolute / norm if norm else typical, margin, floor, noise)

    def _arriving_at(self, name: str) -> float:
        while name and not self._arriving.get(name):
            name = name.rpartition(".")[0]
        return self._arriving.get(name, 0.0) if name else 0.0

    @functools.cache  # noqa: B019 (the object lives for one step)
    def _largest(self, call: ModuleCall) -> float:
        """A compiled graph does not show what arrives at each module."""
        assert call.pair is not None
        return max(self._measured.norm(a.content, b.content) for a, b in call.pair.outputs if a and b)

    # Updates

    def judge_update(self, pair: Pair, least: float, measure: _Measure) -> Iterator[_Judged]:
        """The gradients that an optimizer is given, then how it moved each parameter."""
        record, given = pair.target, {a.path: (a, b) for a, b in pair.inputs if a and b}
        is_set_otherwise = bool(decisive_settings(record, pair.reference, least))
        is_fused = any(value.path == GRAD_SCALE for value in (*record.inputs, *pair.reference.inputs))
        errors: dict[str, float] = {}
        for path, (value, other) in given.items():
            if value.role == "gradient" and (distance := measure(record, value, other)) is not None:
                name = path.removesuffix(".grad")
                judged = self._given_gradient(record, name, value, other, distance)
                errors[name] = 2.0 if judged[2].why is NOISE else min(judged[2].error, 1.9)
                self._drift.gradients[name] = max(self._drift.gradients.get(name, 0.0), errors[name])
                if self._known.get(name, _Gradient()).last is not value.content or is_fused:
                    yield judged
        for value, other in pair.outputs:
            if value and other and value.path in given and (distance := measure(record, value, other)) is not None:
                name = value.path
                error = max(self._drift.gradients.get(name, 0.0), 0.0 if name in errors else self._drift.state)
                judged = self._update(record, given[name], (value, other), distance, error)
                if is_set_otherwise and not distance.identical:
                    finding = Finding(record, value, other, judged[3].distance if judged[3] else distance)
                    finding.evidence, finding.parameter, finding.input_error = Evidence.SETTING, name, errors.get(name, 0.0)
                    judged = value, other, Outcome(Kind.OVER, "", distance.symmetric), finding
                elif judged[3] is not None:
                    judged[3].input_error = min(errors.get(name, error), 1.9)
                self._drift.tensors[name] = distance.symmetric
                self._drift.written.add(name)
                self._drift.accumulated.pop(name, None)
                yield judged

    def _given_gradient(self, record: Record, name: str, value: Value, other: Value, distance: Distance) -> _Judged:
        """Clipping and unscaling multiply all gradients by a factor, which has the error of their total norm."""
        if distance.identical:
            return value, other, EQUAL, None
        unit, known = self._measured.precision.unit, self._known.get(name)
        if known is None:  # without module records, each operator that made it has been judged
            error = max(self._worst, distance.symmetric if self._measured.target.header.config.get("level") == "L1" else 0.0)
            error = error or rounding.unknown_past(unit)
            if distance.symmetric > rounding.LEFTOVERS and len(value.shape) <= 1 and error == distance.symmetric:
                return value, other, Outcome(Kind.WITHIN, NOISE, distance.symmetric, math.inf), None
        elif known.is_noise and not distance.special:
            return value, other, Outcome(Kind.WITHIN, NOISE, distance.symmetric, math.inf), None
        else:
            error = known.error
        total = math.sqrt(self._squares[0] / self._squares[1]) if self._squares[1] else 0.0
        floor = rounding.UNDERFLOW_SPACINGS * self._measured.precision.spacing * math.sqrt(value.content.size)
        floor *= "float16" in (value.dtype, other.dtype)
        expected = Expected("the gradient's own error", error + total + 2 * unit, rounding.INHERITED_CEILING, floor)
        outcome = rounding.weigh(distance, value.content, expected, self._measured.noise.get(other.content))
        if outcome.kind is Kind.WITHIN or (known is None and error == distance.symmetric):
            return value, other, outcome._replace(kind=Kind.WITHIN), None
        finding = Finding(record, value, other, distance, error, outcome.allowed, at_input=True, parameter=name)
        finding.doubt = Doubt.WIDE if outcome.kind is Kind.UNCHECKED else None
        return value, other, outcome, finding

    def _update(
        self, record: Record, before: tuple[Value, Value], after: tuple[Value, Value], apart: Distance, error: float
    ) -> _Judged:
        """Judges `after - before`, in the parameter's own dtype. `error` is the worst of its gradients so far.

        An optimizer that divides by the gradient's size moves an element by a full step even if its gradient is mere
        rounding. So an error e in the gradient becomes one of about its root in the update.
        """
        (value, other), name = after, after[0].path
        unit = max(UNITS.get(each.dtype, 0.0) for each in after)
        allowed = rounding.UPDATE_MARGIN * math.sqrt(error) + rounding.FORWARD_MARGIN * unit
        if error and sum(size > 1 for size in value.shape) <= 1:
            allowed = max(allowed, rounding.VECTOR_UPDATE)
        allowed = min(allowed, rounding.HIGHEST_UPDATE)
        if apart.identical and not error:
            return value, other, EQUAL._replace(allowed=allowed), None
        contents = (before[0].content, before[1].content), (value.content, other.content)
        distance = apart if apart.special else self._measured.distances.of_updates(*contents)
        if distance is None:
            return value, other, Outcome(Kind.UNCHECKED, "its change could not be measured"), None
        size = self._measured.norm(*contents[1])
        floor = size * (1.5 * unit if unit > UNITS["float32"] else unit / 8 if distance.exact else max(unit / 8, rounding.SKETCHED_UPDATE))
        off = max(0.0, distance.absolute - floor) / distance.norm if distance.norm else 0.0
        resize = max(0.0, abs(distance.target_norm - distance.reference_norm) - floor) / (distance.norm or 1.0)
        normal = self._measured.noise.get(other.content)
        is_normal = normal is not None and apart.absolute <= rounding.NOISE_MARGIN * normal.absolute
        is_wrong = off > allowed or resize > max(rounding.RESIZED, error) or _is_lost(before, after, distance)
        if self._measured.exact and not apart.identical:
            return value, other, Outcome(Kind.OVER, "", off), Finding(record, value, other, apart, parameter=name, evidence=Evidence.BITS)
        if not distance.special and (error >= 2 or is_normal or not is_wrong):
            is_noise = error >= 2 or floor > distance.norm
            if is_noise:
                return value, other, Outcome(Kind.WITHIN, NOISE, off, math.inf), None
            return value, other, Outcome(Kind.WITHIN, "the error of its gradients", off, allowed + floor / (distance.norm or 1)), None
        finding = Finding(record, value, other, distance, error, allowed, evidence=Evidence.UPDATE, parameter=name)
        return value, other, Outcome(Kind.OVER, "", distance.symmetric, allowed), finding


def _is_lost(before: tuple[Value, Value], after: tuple[Value, Value], update: Distance) -> bool:
    """Whether a parameter kept its bits in one run, though the other run's update would have changed many of them.

    Elements near zero are spaced finely, so a tensor with both signs shows even an update that is below its rounding.
    """
    for old, new, step in zip(before, after, (update.reference_norm, update.target_norm), strict=True):
        if old.fingerprint is not None and old.fingerprint == new.fingerprint and new.norm:
            unit = UNITS.get(new.dtype, 1.0)
            has_small_elements = (new.min or 0) < 0 < (new.max or 0)
            if step / new.norm > unit * (min(1.0, 200 / new.content.size) if has_small_elements else 1.0):
                return step / new.norm > rounding.SKETCHED_UPDATE or update.exact
    return False
