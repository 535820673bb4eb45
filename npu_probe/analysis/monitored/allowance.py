"""How far apart rounding may have moved two training runs by now. docs/monitor.md gives the rules."""

import math

import numpy as np

from npu_probe.analysis.monitored.pairs import Mask, Pairs
from npu_probe.storage.metrics import NORM, OF_PASSES, Floats
from npu_probe.summary.definition import BUCKETS
from npu_probe.summary.model import SKETCH_FLOOR

MARGIN = 4.0
_AFTER_A_FLIP = 0.1  # once the weights differ at all, one ReLU or top-k that flips can move a gradient this far
_ZERO_IN_THEORY = 32  # roundings of a typical element: all that the gradient of a key's bias consists of
_FADING = 0.9  # for each recorded step
_WANDERING = 2  # steps
_FEW = 16  # elements, which may all be near zero by chance


class DriftAllowance:
    """Remembers earlier steps, by slot. A slow drift is rounding, and a jump is not."""

    def __init__(self) -> None:
        self.level = 0.0  # the median relative error of recent gradients
        self._step: int | None = None
        self._weights_differ = False
        self._peaks, self._recent, self._worst = np.zeros(0), np.zeros(0), np.zeros(0)
        self._weights, self._offsets = np.zeros((0, BUCKETS)), np.zeros((0, BUCKETS))

    @property
    def is_first(self) -> bool:
        return self._step is None

    def make_room(self, slots: int) -> None:
        if more := slots - len(self._peaks):
            self._peaks, self._recent = np.pad(self._peaks, (0, more)), np.pad(self._recent, (0, more))
            self._worst = np.pad(self._worst, (0, more), constant_values=np.nan)
            self._weights, self._offsets = (
                np.pad(each, ((0, more), (0, 0)), constant_values=np.nan) for each in (self._weights, self._offsets)
            )

    def update_sizes(self, pairs: Pairs) -> Floats:
        """How far the reference's parameters moved since the last recorded step; NaN without one."""
        moved: Floats = np.linalg.norm(pairs.sketches[1] - self._weights[pairs.pairing.slots], axis=1)
        return moved

    def added(self, pairs: Pairs, distances: Floats) -> Floats:
        """A parameter keeps its old errors, so only what this step has added to them counts."""
        new = np.linalg.norm(pairs.difference - self._offsets[pairs.pairing.slots], axis=1)
        return np.where(pairs.pairing.of("param") & np.isfinite(distances + new) & (distances > 0), new, distances)

    def allowed(self, pairs: Pairs, unit: float, added: Floats) -> Floats:
        """Absolute, like the distances.

        Part of a bias may have a gradient of rounding alone, which Adam turns into whole steps in any direction.
        So vectors may be off by that much, unless most of them are.
        """
        tight, loose = (self._allowed(pairs, unit, pairs.pairing.is_vector & excuse) for excuse in (False, True))
        for quantity in ("param", "update"):
            vectors = pairs.pairing.of(quantity) & pairs.pairing.is_vector
            if (added > tight)[vectors].sum() > max(1, vectors.sum() / 2):
                loose[vectors] = tight[vectors]
        return loose

    def _allowed(self, pairs: Pairs, unit: float, may_wander: Mask) -> Floats:
        pairing, scales = pairs.pairing, self._scales(pairs)
        least = max(MARGIN * math.sqrt(unit), MARGIN * self.level, _AFTER_A_FLIP * self._weights_differ)
        of_passes = np.maximum(least, MARGIN * self._recent[pairing.slots]) * scales
        of_passes += _ZERO_IN_THEORY * unit * _typical(pairs, pairs.norms, "grad", "local_grad")
        worst = self._worst_gradients(pairs)[pairing.gradient_slots]
        worst = np.where(np.isnan(worst), least, worst)
        rounding = 2 * (pairing.units + SKETCH_FLOOR)
        # Adam makes a full step out of a gradient's sign, so an error e turns into about its root, or one whole flip.
        share = MARGIN * np.sqrt(worst) + np.where(worst * pairing.sizes > 1e-3, 3 / np.sqrt(pairing.sizes + 1), 0)
        share = np.maximum(share, _WANDERING * may_wander)
        moved = self.update_sizes(pairs)
        moved = np.maximum(moved, _typical(pairs, np.nan_to_num(moved), "param") * may_wander)
        steps = 1 if self._step is None else pairs.target.step - self._step
        of_weights = np.where(
            np.isnan(moved),
            (2 * unit + rounding + share) * np.maximum(pairs.norms, np.nan_to_num(pairs.mine[:, NORM])),
            rounding * math.sqrt(steps) * pairs.norms + (share + MARGIN * rounding) * moved,
        )
        # Between two recorded steps, gradients may have differed by more than any that we saw.
        squared = np.where(pairing.of("exp_avg_sq"), worst * (1 + worst), worst)
        of_moments = (2 * MARGIN * squared + MARGIN * rounding + least * (steps > 1 or self.is_first)) * scales
        allowed: Floats = np.select(
            [pairing.of(*OF_PASSES), pairing.of("param"), pairing.of("exp_avg", "exp_avg_sq")],
            [of_passes, of_weights, of_moments],
            of_moments + share * np.maximum(scales, np.sqrt(pairing.sizes)),
        )
        return allowed

    def learn(self, pairs: Pairs) -> None:
        pairing, usable = pairs.pairing, pairs.measured & np.isfinite(pairs.distances) & ~pairs.nonfinite
        slots, scales = pairing.slots[usable], self._scales(pairs)
        errors = np.divide(pairs.distances, scales, out=np.zeros(len(scales)), where=scales > 0)
        self._worst = self._worst_gradients(pairs)
        self._recent[slots] = np.maximum(_FADING * self._recent[slots], errors[usable])
        self._peaks[slots] = np.maximum(_FADING * self._peaks[slots], pairs.norms[usable])
        self._weights[slots], self._offsets[slots] = pairs.sketches[1][usable], pairs.difference[usable]
        self._weights_differ |= bool(errors[usable].any())
        self._step = pairs.target.step
        leading = next((each for each in map(pairing.of, ("grad", "exp_avg", "param")) if each.any()), usable)
        if (leading & usable).any():
            self.level = float(np.median(self._recent[pairing.slots[leading & usable]]))

    def _scales(self, pairs: Pairs) -> Floats:
        """A norm that is small just now does not make its error large."""
        by_chance = _typical(pairs, pairs.norms, "grad", "local_grad", "exp_avg") * (pairs.pairing.sizes < _FEW)
        scales: Floats = np.maximum.reduce([pairs.norms, self._peaks[pairs.pairing.slots] / 2, by_chance])
        return scales

    def _worst_gradients(self, pairs: Pairs) -> Floats:
        """The optimizer's state remembers them all. NaN for a gradient that was never recorded."""
        seen: Mask = pairs.pairing.of("grad") & pairs.measured & ~pairs.nonfinite
        worst, slots = self._worst.copy(), pairs.pairing.slots[seen]
        worst[slots] = np.fmax(worst[slots], np.minimum(pairs.relative(pairs.distances)[seen], 1e6))
        return worst


def _typical(pairs: Pairs, norms: Floats, *quantities: str) -> Floats:
    """The norm that each tensor would have if its elements were of the usual size for its quantity."""
    roots = np.sqrt(np.maximum(pairs.pairing.sizes, 1))
    typical = np.zeros(len(roots))
    for quantity in quantities:
        if (mask := pairs.pairing.of(quantity)).any():
            typical[mask] = np.median(norms[mask] / roots[mask]) * roots[mask]
    return typical
