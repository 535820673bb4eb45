"""Two aligned runs, paired, with the means to measure them: all that the judge is given."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from npu_probe.analysis.align.view import View
from npu_probe.analysis.distance import Distance, Distances, scale
from npu_probe.analysis.measure.following import Following, find_following
from npu_probe.analysis.measure.loss_scale import LossScale, find_loss_scale
from npu_probe.analysis.measure.padding import Padding
from npu_probe.analysis.measure.precision import Precision, precision_of
from npu_probe.analysis.pair.records import Pairing, pair_records
from npu_probe.storage.records import Content

Noise = Mapping[Content, Distance]  # how far a second healthy run is from each value of the reference


@dataclass(frozen=True)
class Measured:
    """One step of two runs. Distances are computed when they are first asked for."""

    target: View
    reference: View
    pairing: Pairing
    distances: Distances
    precision: Precision
    padding: Padding
    loss_scale: LossScale | None
    noise: Noise
    exact: bool  # equal bits are demanded
    rtol: float | None  # the error that a call or weight may add, in place of the dtypes' roundings
    following: Following | None

    @property
    def views(self) -> tuple[View, View]:
        return self.target, self.reference

    def norm(self, value: Content, other: Content) -> float:
        """The larger of their norms, without any loss scale."""
        mine, theirs = self.distances.factors(value, other) if self.loss_scale else (1.0, 1.0)
        return max(scale(value.summary) * mine, scale(other.summary) * theirs)


def measure(target: View, reference: View, noise: Noise, exact: bool = False, rtol: float | None = None) -> Measured:
    distances = Distances(target.token_count)
    pairing = pair_records(target.records, reference.records, distances)
    following = find_following(target, reference)
    loss_scale = None if exact else find_loss_scale(target.records, reference.records, pairing, following is not None)
    if loss_scale is not None:
        distances.divide_out(loss_scale.gradients)
    precision = precision_of(target, reference, loss_scale.scales if loss_scale else (1.0, 1.0))
    if rtol is not None:  # it takes the place of a quantiser's steps too
        precision = replace(precision, quantised=dict.fromkeys(precision.quantised, precision.unit))
    padding = Padding(target.records, reference.records, distances)
    return Measured(
        target, reference, pairing, distances, precision, padding, loss_scale, noise, exact, rtol, following
    )


def measure_noise(healthy: View, reference: View) -> Noise:
    """How far a second healthy run is from the reference, wherever they differ."""
    noise: dict[Content, Distance] = {}
    measured = measure(healthy, reference, {})
    for pair in measured.pairing.pairs.values():
        for value, other in (*pair.inputs, *pair.outputs) if pair.certain else ():
            distance = measured.distances.between(value.content, other.content) if value and other else None
            if other and distance and distance.absolute:
                noise.setdefault(other.content, distance)
    return noise
