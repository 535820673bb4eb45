"""How far apart rounding may have moved two training runs by now. docs/internals/blame.md gives the rules."""

import math
from typing import NamedTuple

import numpy as np

from npu_probe.analysis.monitored.pairs import Mask, Pairs
from npu_probe.config import QUANTITIES
from npu_probe.storage.metrics import NORM, OF_PASSES, Floats
from npu_probe.summary.definition import BUCKETS
from npu_probe.summary.model import SKETCH_FLOOR

MARGIN = 4.0  # times an expected error
_MOST_EXCUSED = 0.7  # of a value's size. Zeros are off by 1, and a sketch may estimate that a quarter too low
_AFTER_A_FLIP = 0.1  # once the weights differ at all, one ReLU or top-k that flips can move a gradient this far
_ZERO_IN_THEORY = 32  # roundings of a typical element: all that the gradient of a key's bias consists of
_FADING = 0.9  # for each recorded step
_BIAS_UPDATES = 2  # whole updates that a bias may be off by
_FEW = 16  # elements, which may all be near zero by chance


class Limits(NamedTuple):
    """Absolute distances, one for each pair."""

    allowed: Floats  # beyond this, a pair is wrong
    ceiling: Floats  # beyond this it is no pass, whatever is allowed: zeros would be about as close


class DriftAllowance:
    """The error that each metric may have, given those of earlier steps. A slow drift is rounding, and a jump is not.

    Every rule treats the two runs alike.
    """

    def __init__(self) -> None:
        self.level = 0.0  # the median relative error of recent gradients
        self._step: int | None = None
        self._weights_differ = False
        self._peaks, self._recent, self._worst = np.zeros(0), np.zeros(0), np.zeros(0)
        self._sketches = np.zeros((2, 0, BUCKETS))  # of the last recorded step, by run and slot

    @property
    def is_first(self) -> bool:
        return self._step is None

    def make_room(self, slots: int) -> None:
        if more := slots - len(self._peaks):
            self._peaks, self._recent = np.pad(self._peaks, (0, more)), np.pad(self._recent, (0, more))
            self._worst = np.pad(self._worst, (0, more), constant_values=np.nan)
            self._sketches = np.pad(self._sketches, ((0, 0), (0, more), (0, 0)), constant_values=np.nan)

    def update_sizes(self, pairs: Pairs) -> Floats:
        """How far each value moved since the last recorded step, in the run where it moved less. NaN at first."""
        moved: Floats = np.linalg.norm(pairs.sketches - self._sketches[:, pairs.pairing.slots], axis=2).min(0)
        return moved

    def added(self, pairs: Pairs, distances: Floats) -> Floats:
        """The distances that this step has added. A parameter keeps its old errors, and those do not count."""
        mine, theirs = self._sketches[:, pairs.pairing.slots]
        new = np.linalg.norm(pairs.difference - (mine - theirs), axis=1)
        return np.where(pairs.pairing.of("param") & np.isfinite(distances + new) & (distances > 0), new, distances)

    def limits(self, pairs: Pairs, unit: float, added: Floats) -> Limits:
        """The limits of this step. `unit` is one rounding of the coarser run.

        Part of a bias may have a gradient of rounding alone, which Adam turns into whole steps in any direction.
        So vectors may be off by that much, unless most of them are.
        """
        moved, scales = self.update_sizes(pairs), self._scales(pairs)
        tight, loose = (
            self._allowed(pairs, unit, moved, scales, pairs.pairing.is_vector & excuse) for excuse in (False, True)
        )
        for quantity in ("param", "update"):
            vectors = pairs.pairing.of(quantity) & pairs.pairing.is_vector
            if (added > tight)[vectors].sum() > max(1, vectors.sum() / 2):
                loose[vectors] = tight[vectors]
        return Limits(loose, self._ceiling(pairs, unit, moved, scales))

    def _ceiling(self, pairs: Pairs, unit: float, moved: Floats, scales: Floats) -> Floats:
        pairing, norms = pairs.pairing, pairs.smaller_norms
        typical = _typical(pairs, norms, *QUANTITIES)
        rounding = self._weight_rounding(pairs)
        of_bias = (1 + _BIAS_UPDATES) * np.maximum(moved, _typical(pairs, np.nan_to_num(moved), "param"))
        of_update = rounding + np.where(pairing.is_vector, of_bias, _MOST_EXCUSED * moved)
        of_weight = _MOST_EXCUSED * np.maximum(norms, typical * pairing.is_vector)
        ceiling: Floats = np.select(
            [pairing.of("param"), pairing.of("update") & pairing.is_vector],
            [np.where(np.isnan(moved), of_weight, of_update), (1 + _BIAS_UPDATES) * np.maximum(scales, typical)],
            _MOST_EXCUSED * scales + _ZERO_IN_THEORY * unit * typical,
        )
        return ceiling

    def _steps_since_last(self, pairs: Pairs) -> int:
        return 1 if self._step is None else pairs.target.step - self._step

    def _weight_rounding(self, pairs: Pairs) -> Floats:
        """What storing the parameters, once in each step, and sketching them may add to a distance."""
        rounding: Floats = _storage_rounding(pairs) * math.sqrt(self._steps_since_last(pairs)) * pairs.smaller_norms
        return rounding

    def _allowed(self, pairs: Pairs, unit: float, moved: Floats, scales: Floats, is_bias: Mask) -> Floats:
        pairing = pairs.pairing
        least = max(MARGIN * math.sqrt(unit), MARGIN * self.level, _AFTER_A_FLIP * self._weights_differ)
        of_passes = np.maximum(least, MARGIN * self._recent[pairing.slots]) * scales
        of_passes += _ZERO_IN_THEORY * unit * _typical(pairs, pairs.smaller_norms, "grad", "local_grad")
        worst = self._worst_gradients(pairs)[pairing.gradient_slots]
        worst = np.where(np.isnan(worst), least, worst)
        rounding = _storage_rounding(pairs)
        # Adam makes a full step out of a gradient's sign, so an error e turns into about its root, or one whole flip.
        share = MARGIN * np.sqrt(worst) + np.where(worst * pairing.sizes > 1e-3, 3 / np.sqrt(pairing.sizes + 1), 0)
        share = np.maximum(share, _BIAS_UPDATES * is_bias)
        moved = np.maximum(moved, _typical(pairs, np.nan_to_num(moved), "param") * is_bias)
        steps = self._steps_since_last(pairs)
        larger_norms = np.nan_to_num(np.fmax(pairs.mine[:, NORM], pairs.theirs[:, NORM]))
        of_weights = np.where(
            np.isnan(moved),
            (2 * unit + rounding + share) * larger_norms,
            self._weight_rounding(pairs) + (share + MARGIN * rounding) * moved,
        )
        # Between two recorded steps, gradients may have differed by more than any that we saw.
        squared = np.where(pairing.of("exp_avg_sq"), worst * (1 + worst), worst)
        scales = np.where(worst > 1, np.maximum(scales, larger_norms), scales)  # such a gradient is only rounding
        of_moments = (2 * MARGIN * squared + MARGIN * rounding + least * (steps > 1 or self.is_first)) * scales
        allowed: Floats = np.select(
            [pairing.of(*OF_PASSES), pairing.of("param"), pairing.of("exp_avg", "exp_avg_sq")],
            [of_passes, of_weights, of_moments],
            of_moments + share * np.maximum(scales, np.sqrt(pairing.sizes)),
        )
        return allowed

    def learn(self, pairs: Pairs) -> None:
        """Remember a step's errors and sizes for the next."""
        pairing, usable = pairs.pairing, pairs.measured & np.isfinite(pairs.distances) & ~pairs.nonfinite
        slots, scales = pairing.slots[usable], self._scales(pairs)
        errors = np.divide(pairs.distances, scales, out=np.zeros(len(scales)), where=scales > 0)
        self._worst = self._worst_gradients(pairs)
        self._recent[slots] = np.maximum(_FADING * self._recent[slots], errors[usable])
        self._peaks[slots] = np.maximum(_FADING * self._peaks[slots], pairs.smaller_norms[usable])
        self._sketches[:, slots] = [each[usable] for each in pairs.sketches]
        self._weights_differ |= bool(errors[usable].any())
        self._step = pairs.target.step
        leading = leading_quantity(pairs)
        if (leading & usable).any():
            self.level = float(np.median(self._recent[pairing.slots[leading & usable]]))

    def _scales(self, pairs: Pairs) -> Floats:
        """What errors are relative to here. A norm that is small just now does not make its error large."""
        by_chance = _typical(pairs, pairs.smaller_norms, "grad", "local_grad", "exp_avg") * (pairs.pairing.sizes < _FEW)
        scales: Floats = np.maximum.reduce([pairs.smaller_norms, self._peaks[pairs.pairing.slots] / 2, by_chance])
        return scales

    def _worst_gradients(self, pairs: Pairs) -> Floats:
        """Each gradient's largest error so far, which the optimizer's state remembers. NaN if it was never recorded."""
        seen: Mask = pairs.pairing.of("grad") & pairs.measured & ~pairs.nonfinite
        worst, slots = self._worst.copy(), pairs.pairing.slots[seen]
        worst[slots] = np.fmax(
            worst[slots], np.minimum(pairs.relative(pairs.distances, pairs.smaller_norms)[seen], 1e6)
        )
        return worst


def leading_quantity(pairs: Pairs) -> Mask:
    """The pairs that tell best how far the runs have drifted: the gradients, if they are recorded."""
    masks = map(pairs.pairing.of, ("grad", "exp_avg", "param"))
    return next((each for each in masks if each.any()), pairs.measured)


def _storage_rounding(pairs: Pairs) -> Floats:
    """The relative error of storing and sketching a value, once in each run."""
    rounding: Floats = 2 * (pairs.pairing.units + SKETCH_FLOOR)
    return rounding


def _typical(pairs: Pairs, norms: Floats, *quantities: str) -> Floats:
    """The norm that each tensor would have if its elements were of the usual size for its quantity."""
    roots = np.sqrt(np.maximum(pairs.pairing.sizes, 1))
    typical = np.zeros(len(roots))
    for quantity in quantities:
        if (mask := pairs.pairing.of(quantity)).any():
            typical[mask] = np.median(norms[mask] / roots[mask]) * roots[mask]
    return typical
