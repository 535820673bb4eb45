"""Puts the parts of each value together, in the reading that fits the other run's value.

The shapes leave few readings, such as replicas or terms of a sum, and the values choose among those. Of replicas that
differ, the one that is furthest from the other run stands for all.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import msgspec
import numpy as np

from npu_probe.layouts.derived import summarised
from npu_probe.layouts.ranks import readings
from npu_probe.layouts.ranks.readings import Batch, Reading
from npu_probe.layouts.ranks.scattered import Parts, Scattered, Use
from npu_probe.layouts.ranks.wholes import Shape, Whole, scaled
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content
from npu_probe.summary.model import Summary, sketch_vector

NO_SKETCH = "the statistics of its parts do not show the whole"
NO_FIT = "the ranks' parts do not make up the other run's shape"
NO_PARTNER = "the other run has no such value to show how the ranks' parts fit together"
_FAR = 0.1  # a relative distance that rounding does not cause, so that fused readings are worth a try
_CLEARLY = 0.5  # a later reading is taken if it leaves less than this share of the distance
_NO_WORSE = 1.5  # a sum may be this much further off than its best term, which may be nearly all of it
_SAME_SIZE = 0.25  # as the logarithm of the ratio of two norms
_LOSS_SCALE = 100.0  # two norms this far apart are compared by direction alone


class Assembly(NamedTuple):
    """How a merged value was made."""

    reading: Reading
    whole: Whole | None  # the copy that stands for it; None if it has no reading
    statistics: Summary | None = None  # all that is known of a value that is not measured


class Assembler:
    """Assembles the values of one step. Either run's may be `Scattered`, or both."""

    def __init__(self, needs_bits: bool = False) -> None:
        self._needs_bits = needs_bits  # a sum of sketches cannot show that two values have the same
        self.assemblies: dict[Content, Assembly] = {}
        self._made: dict[Parts, list[Content]] = {}
        self._averages: bool | None = None  # the whole loss is the mean of the ranks' losses, and not their sum
        self._is_dealt: bool | None = None  # the samples go to the ranks in turn, and not in blocks

    def afresh(self) -> "Assembler":
        """One that knows how the batch is split, and whose choices bind no later ones."""
        other = Assembler(self._needs_bits)
        other._averages, other._is_dealt = self._averages, self._is_dealt
        return other

    def pair(self, mine: Content, theirs: Content, shape: Shape | None = None) -> tuple[Content, Content]:
        """The two runs' values at one edge. `shape` is that of both, if the caller knows it."""
        sides = mine, theirs
        if not any(isinstance(side, Scattered) for side in sides):
            return sides
        if any(isinstance(side, Scattered) and side.parts.obstacle for side in sides):
            return self.alone(mine, theirs), self.alone(theirs, mine)
        shape = _common_shape(sides) if shape is None else shape
        if shape is not None:
            known = [self._known(side, shape) for side in sides]
            if known[0] is not None and known[1] is not None:
                return known[0], known[1]
            if (
                chosen := self._choose([old or side for old, side in zip(known, sides, strict=True)], shape)
            ) is not None:
                a, b = (old or self._keep(side, *new) for old, side, new in zip(known, sides, chosen, strict=True))
                _calibrate(a, b)
                _calibrate(b, a)
                return a, b
        return self.alone(mine, theirs), self.alone(theirs, mine)

    def alone(self, content: Content, other: Content | None = None) -> Content:
        """A value that the other run lacks, or has in a shape that these parts do not make up."""
        if not isinstance(content, Scattered):
            return content
        parts, hint = content.parts, None if other is None or isinstance(other, Scattered) else other.line.shape
        if parts.obstacle:
            return self._unmeasured(content, hint, parts.obstacle)
        if made := [each for each in self._made.get(parts, ()) if self._is_allowed(each, content)]:
            return made[0]
        shape = readings.shape_alone(parts, content.use, hint)
        found = [] if shape is None else self._readings(content, shape, self._averages is not False)
        if not found:
            return self._unmeasured(content, hint, NO_PARTNER if other is None else NO_FIT)
        reading = next((each for each in found if len(each.copies) == 1), found[0])
        return self._keep(content, reading, reading.copies[-1])

    def _known(self, content: Content, shape: Shape) -> Content | None:
        """What the same parts have been made into before, so that calls which share a value still do."""
        if not isinstance(content, Scattered):
            return content
        made = self._made.get(content.parts, ())
        return next((each for each in made if each.size == math.prod(shape) and self._is_allowed(each, content)), None)

    def _is_allowed(self, made: Content, content: Scattered) -> bool:
        reading, use = self.assemblies[made].reading, content.use
        is_whole = not reading.is_partial and (not reading.is_unreduced or use.is_of_own_loss)
        return is_whole or use.may_be_partial or content.parts.is_declared_partial

    def _readings(self, side: Content, shape: Shape, averages: bool, is_fused: bool = False) -> list[Reading]:
        if not isinstance(side, Scattered):
            return [Reading([Whole(side, side, (), None)])]
        batch = Batch(1 / side.parts.splits if averages else 1.0, bool(self._is_dealt))
        found = readings.readings(side.parts, side.use, shape, batch)
        if is_fused and side.use is not Use.DATA:
            found += readings.readings(side.parts, side.use, shape, batch, readings.FUSED)
        return found

    def _choose(self, sides: Sequence[Content], shape: Shape) -> list[tuple[Reading, Whole]] | None:
        if self._averages is None and shape and any(map(_is_weighted, sides)):
            self._averages = self._finds_average(sides, shape)
        averages = self._averages is not False
        best = _best(*(self._readings(side, shape, averages) for side in sides))
        if best is not None and self._is_dealt is None and any(_splits_data(side, shape) for side in sides):
            best = self._finds_dealing(sides, shape, best)
        if best is not None and best.distance > _FAR and _may_be_fused(sides, shape):
            best = _best(*(self._readings(side, shape, averages, is_fused=True) for side in sides))
        routed = (
            [side.parts for side in sides if _may_be_routed(side, shape)]
            if best is None or best.distance > _FAR
            else []
        )
        for parts in routed:  # if it is wrong instead, so is the result of the module that has made it
            parts.take_for_routed()
        return None if best is None or routed else best.chosen

    def _finds_dealing(self, sides: Sequence[Content], shape: Shape, in_blocks: "_Match") -> "_Match":
        """From the first value that tells. `DistributedSampler` deals the samples out in turn, which is no fault."""
        self._is_dealt = True
        dealt = _best(*(self._readings(side, shape, self._averages is not False) for side in sides)) or in_blocks
        if dealt.distance < _FAR < in_blocks.distance:
            return dealt
        self._is_dealt = None if dealt.distance == in_blocks.distance else False
        return in_blocks

    def _finds_average(self, sides: Sequence[Content], shape: Shape) -> bool | None:
        """From the first gradient. It is settled once, or a gradient that is halved on two ranks would pass."""
        for averages in (True, False):
            best = _best(*(self._readings(side, shape, averages) for side in sides))
            a, b = (whole.content.summary.norm for _, whole in best.chosen) if best else (None, None)
            if not (a and b):
                return None
            if abs(math.log(a / b)) < _SAME_SIZE:
                return averages
        return True

    def _keep(self, scattered: Content, reading: Reading, whole: Whole) -> Content:
        assert isinstance(scattered, Scattered)
        content, parts = whole.content, scattered.parts
        is_own = len(whole.parts) == 1 and content is whole.parts[0][1]
        is_box = is_own and content.line.shard is not None and content.line.shard.kind == "box"
        statistics = None
        if is_box or not (is_own or content.saved or (content.summary.sketch and not self._needs_bits)):
            statistics = None if is_box else content.summary
            content = self._unmeasured(scattered, whole.shape, NO_FIT if is_box else NO_SKETCH)
        else:
            content = copy.copy(content) if is_own else content
            content.line = msgspec.structs.replace(content.line, id=parts.line.id, name=parts.line.name, shard=None)
            if any(each.line.status == fmt.UNINITIALISED for _, each in whole.parts):
                content.line.status = fmt.UNINITIALISED
        self.assemblies[content] = Assembly(reading, whole, statistics)
        self._made.setdefault(parts, []).append(content)
        return content

    def _unmeasured(self, scattered: Scattered, shape: Shape | None, reason: str) -> Content:
        norm = math.hypot(*(part.summary.norm or 0.0 for part in scattered.parts.held.values()))  # tells it from zeros
        content = summarised(
            scattered, scattered.line.shape if shape is None else shape, Summary(norm=norm if shape is None else None)
        )
        content.line.status, content.line.reason = fmt.SKIPPED, reason
        content.producer_name = scattered.parts.first.producer_name
        self.assemblies[content] = Assembly(Reading([]), None)
        return content


def _is_weighted(side: Content) -> bool:
    return isinstance(side, Scattered) and side.use.is_of_own_loss and side.parts.splits > 1


def _splits_data(side: Content, shape: Shape) -> bool:
    return isinstance(side, Scattered) and side.use.has_batch and len(side.parts.grid) > 1 and side.line.shape != shape


def _may_be_routed(side: Content, shape: Shape) -> TypeGuard[Scattered]:
    """Whether it is a flat list of the batch's tokens, or of some of them."""
    return (
        isinstance(side, Scattered)
        and side.parts.may_be_routed
        and len(shape) == 2
        and shape[0] != side.parts.batch * len(side.parts.grid)
    )


def _may_be_fused(sides: Sequence[Content], shape: Shape) -> bool:
    rows = (side.parts.grid[0] for side in sides if isinstance(side, Scattered))
    return any(len(row) > 1 and row[0].shape != shape for row in rows)


def _common_shape(sides: Sequence[Content]) -> Shape | None:
    """That of a run which has the whole. Between two jobs, the one that takes the fewest guesses."""
    options = []
    for side in sides:
        if not isinstance(side, Scattered):
            return side.line.shape
        options.append(readings.possible_shapes(side.parts, side.use))
    mine, theirs = options
    shared = [shape for shape in mine if shape in theirs]
    return min(shared, key=lambda shape: (mine[shape] + theirs[shape], math.prod(shape)), default=None)


class _Match(NamedTuple):
    chosen: list[tuple[Reading, Whole]]  # for each run
    distance: float  # between those two copies, the furthest apart
    least: float  # between any two


def _best(mine: list[Reading], theirs: list[Reading]) -> _Match | None:
    """The first pair of readings, unless a later one is clearly nearer."""
    best: _Match | None = None
    for a, b in itertools.product(mine, theirs):
        pairs = [*((x, b.copies[0]) for x in a.copies), *((a.copies[0], y) for y in b.copies[1:])]
        distances = [_apart(x.content.summary, y.content.summary) for x, y in pairs]
        x, y = pairs[distances.index(worst := max(distances))]
        if best is None or (worst < _CLEARLY * best.distance and worst <= _NO_WORSE * best.least + 1e-5):
            best = _Match([(a, x), (b, y)], worst, min(distances))
    return best


def _apart(a: Summary, b: Summary) -> float:
    """A relative distance by the sketches, or by the norms if there are none. 0 if nothing is known."""
    if a.nan_count is None or b.nan_count is None:
        return 0.0
    if a.nan_count != b.nan_count:
        return math.inf
    x, y = sketch_vector(a), sketch_vector(b)
    if x is None or y is None:
        x, y = np.array([a.norm or 0.0]), np.array([b.norm or 0.0])
    smaller, larger = sorted(float(np.linalg.norm(each)) for each in (x, y))
    if smaller and larger > _LOSS_SCALE * smaller and len(x) > 1:
        return math.dist(x / np.linalg.norm(x), y / np.linalg.norm(y)) + 1e-3
    return math.dist(x, y) / larger if 0 < larger < math.inf else 0.0


def _calibrate(content: Content, other: Content) -> None:
    """Gives a sum of sketches the statistics that it lacks: the other run's, times the ratio of the sketches' norms.

    The sketch alone would misjudge the norm by a tenth, whereas this is off by no more than the two values are apart.
    """
    if content.saved or content.summary.min is not None or other.summary.min is None:
        return
    mine, theirs = sketch_vector(content.summary), sketch_vector(other.summary)
    if mine is not None and theirs is not None and theirs.any() and not other.summary.left_out:
        summary = scaled(other.summary, float(np.linalg.norm(mine) / np.linalg.norm(theirs)))
        summary.sketch, summary.sketch_norm = content.summary.sketch, summary.norm
        content.summary = summary
