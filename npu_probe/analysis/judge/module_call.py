"""One call of a module as its edges show it, and the error that rounding would leave in what its own code makes.

Nothing here depends on the operators inside, so that every level judges a module alike. Only what they *measurably* did
to a choice or at a step can add to it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from npu_probe.analysis import thresholds
from npu_probe.analysis.distance import largest, peak_share, scale
from npu_probe.analysis.judge import flips, rounding
from npu_probe.analysis.judge.outcomes import Finding
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.measure.precision import Precision
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import ROUNDOFF, UNITS
from npu_probe.storage.records import Content, Record


@dataclass(eq=False, slots=True)
class ModuleCall:
    """What is known of a call so far. With no `pair`, it is the code outside every module."""

    pair: Pair | None
    outer: "ModuleCall | None"
    unit: float
    is_backward: bool
    forward: "ModuleCall | None" = None
    error: float = 0.0  # the largest measured on what its own code could read: its inputs, and its children's results
    activation_error: float = 0.0  # the same, without its weights
    traced: float = 0.0  # the same, with the results of its operators
    hops: float = 0.0  # how many operators stand between those values and its results, uncompared
    complete: bool = True  # all of those values were measured
    values: list[Content] = field(default_factory=list)  # the real activations among them
    is_followed: bool = False  # one run was given the other's values
    has_drawn: bool = False  # but random numbers of its own
    given: list[Content] = field(default_factory=list)  # the last few of those values, as the leader has them
    has_children: bool = False
    attends: bool = False
    has_mask: bool = False
    loss: float | None = None  # its size, if the call gives a single number
    step_error: float = 0.0  # of values that it has put through a step function
    flip: Finding | None = None
    rerouted: bool = False  # it holds integers that rounding has flipped, and may select or sort by them
    inherited: Finding | None = None  # a suspect among its inputs
    suspect: Finding | None = None  # one that arose inside it
    arriving: float = 0.0  # in backward: the norm of the largest gradient that it was given
    noise: float = 0.0  # the largest absolute error of values that are nothing but rounding
    only_noise: bool = False  # all gradients that it was given are such
    _gain: tuple[int, float] = 0, 1.0  # of its attention, and from how many values that was computed

    @property
    def paired(self) -> Pair:
        """Its `pair`, where it is known to be a module's call."""
        assert self.pair is not None
        return self.pair

    @property
    def is_root(self) -> bool:
        """Whether no paired module call is around it."""
        return self.outer is None or self.outer.pair is None

    def expected(self, precision: Precision, value: Content, error: float, hops: float) -> Expected:
        """For an activation or its gradient that the call's own code made from values that are `error` off."""
        typical = error + rounding.roundings(self.unit, hops)
        forward = self.forward if self.is_backward and self.forward is not None else self
        gain, rule = 1.0, "the error of the module's inputs"
        if forward.attends or forward.loss is not None or self.pair is None:
            gain, rule = max(
                (gain, rule), (forward.attention_gain(), "attention"), (self._loss_gain(forward), "a loss")
            )
        floor = thresholds.CONSEQUENCE_MARGIN * self.noise
        if precision.spacing:
            floor = max(floor, precision.underflow(value.size, self.is_backward))
        if not self.is_backward:
            gain, floor = max(gain, self._rectifier_gain(value)), max(floor, self._angle_error(value))
            return Expected(rule, typical, thresholds.FORWARD_MARGIN * gain, floor, None, not self.flip)
        if forward.step_error:
            typical += rounding.share_that_jumps(forward.step_error, value.size or 1, peak_share(value)) / 2
            rule = "a step in the gradient"
        # With one key, or a row that is all padding, the gradients of queries and keys are zero in theory.
        may_be_zero = forward.attends and min(precision.units) <= UNITS["float32"]
        zero = rounding.true_zero(precision, self.arriving) if may_be_zero else None
        return Expected(rule, typical, thresholds.BACKWARD_MARGIN * gain, floor, zero)

    def sharpened(self, expected: Expected, own: Content, error: float) -> Expected:
        """In a followed call, only the inherited `error` can be amplified by more than its own operators are known to.

        `own` is the follower's value. If that is just one which it was given, the call has computed nothing.
        """
        if self.error > self.activation_error and not any(v.role == "parameter" for v in self.paired.target.inputs):
            return expected  # its buffers were rounded with the whole model, as frequencies are by `model.half()`
        forward = self.forward or self
        sharp = thresholds.FOLLOWED_BACKWARD if self.is_backward else thresholds.FOLLOWED_FORWARD
        if not any(_has_same_elements(own, each) for each in self.given):
            sharp *= max(
                self._loss_gain(forward), forward.attention_gain() * thresholds.FOLLOWED_ATTENTION * forward.attends
            )
        allowed = expected.margin * error + sharp * (expected.error - error)
        return expected._replace(margin=allowed / expected.error)

    def attention_gain(self) -> float:
        if self.attends and self._gain[0] != len(self.values):
            self._gain = len(self.values), attention_gain(self.values[self._input_count() :] or self.values)
        return self._gain[1]

    def choice_error(self) -> float:
        """The error of the scores that it may choose by, relative to their spread."""
        return (self.error + self.unit) * max(map(flips.offset_of, self.values[-4:]), default=1.0)

    def input_size(self) -> float:
        """The rms of its first input."""
        return _rms(self.values[0]) if self.values else 1.0

    def crest(self) -> float:
        """How far the largest element of its first input stands out."""
        return largest(self.values[0].summary) / (_rms(self.values[0]) or 1.0) if self.values else 0.0

    def shows_step(self, value: Content, other: Content) -> bool:
        """Whether it made this by a piecewise linear function: cut off at zero, or with the largest element kept."""
        mine, theirs = value.summary, other.summary
        if mine.min == 0 == theirs.min and mine.max and not self.attends:
            return True
        if self.pair is None or self.has_children or not mine.max:
            return False
        given = [(a.content.summary, b.content.summary) for a, b in self.pair.inputs if a and b]
        return any((a.max, b.max) == (mine.max, theirs.max) and a.norm != mine.norm for a, b in given)

    def _rectifier_gain(self, result: Content) -> float:
        """An activation function keeps the error of the large elements, and drops the norm of the negative ones."""
        if not self.values or (source := self.values[-1]).line.shape != result.line.shape:
            return 1.0
        mine, given = result.summary, source.summary
        keeps_largest = mine.max and given.max and 0.5 < mine.max / given.max < 1.1
        shrinks = scale(given) / (scale(mine) or math.inf) if keeps_largest else 0.0
        return max(1.0, shrinks / thresholds.RECTIFIED_SHARE)

    def _angle_error(self, result: Content) -> float:
        """Sines of large positions or timesteps hold the absolute error that float32 leaves in their angles."""
        summary = result.summary
        if self.pair is None or self.has_children or not -2 < (summary.min or 0) < 0 < (summary.max or 0) < 2:
            return 0.0
        inputs = self.pair.target.inputs
        if any(value.role == "parameter" for value in inputs):
            return 0.0
        reach = max((largest(v.content.summary) for v in inputs if len(v.content.line.shape) <= 2), default=0.0)
        error = reach * min(self.unit, 2 * ROUNDOFF["float32"]) * math.sqrt(result.size) if reach > 16 else 0.0
        return min(error, thresholds.LEAST_CEILING * scale(summary))

    def _loss_gain(self, forward: "ModuleCall") -> float:
        """Cross entropy amplifies the error of a logit as softmax does, and a small loss is a small difference."""
        if forward.loss is None and not (self.pair is None and self.is_backward):
            return 1.0
        logits = forward.values[-1:] if forward.pair is not None and forward.has_children else forward.values
        gain = max(map(_rms, logits), default=0.0) / thresholds.LOGIT_SIZE
        if forward.loss is None:
            return max(thresholds.UNSEEN_LOSS_GAIN, gain)
        return max(1.0, gain / min(1.0, math.sqrt(forward.loss) or 1.0))

    def _input_count(self) -> int:
        """How many of `values` are its own inputs."""
        inputs = {value.content for value in self.pair.target.inputs} if self.pair else set()
        return next((n for n, value in enumerate(self.values) if value not in inputs), len(self.values))


def attention_gain(operands: Sequence[Content]) -> float:
    """How much attention amplifies an error, if the largest two operands are its queries and keys.

    Softmax turns the absolute error of a score into a relative one, and scores grow with both.
    """
    first, second = [*sorted(map(_rms, operands), reverse=True) * 2, 0.0, 0.0][:2]
    return max(1.0, first * second / thresholds.SCORE_SIZE)


def _has_same_elements(a: Content, b: Content) -> bool:
    mine, theirs = a.summary, b.summary
    is_alike = (a.size, mine.min, mine.max) == (b.size, theirs.min, theirs.max)
    return is_alike and math.isclose(mine.norm or 0.0, theirs.norm or 0.0, rel_tol=1e-6)


def has_heads(record: Record) -> bool:
    """Whether it is attention: it has a number or size of heads, or is given three tensors that are split in them."""
    is_given_heads = (
        sum(len(value.content.line.shape) == 4 and value.role == "activation" for value in record.inputs) > 2
    )
    return is_given_heads or any("head" in name and type(size) is int for name, size in record.line.arguments.items())


def weight_error(error: float, weight: Content, call: Record) -> float:
    """What a parameter's error means for the call's result. A bias near zero can be far off and change nothing."""
    if len(weight.line.shape) > 1 or not call.outputs:
        return error
    absolute = error * max(_rms(weight), largest(weight.summary) / 8)
    return min(error, absolute / min(1.0, _rms(call.outputs[0].content) or 1.0))


def _rms(content: Content) -> float:
    return scale(content.summary) / math.sqrt(content.size or 1)
