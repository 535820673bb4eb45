"""Pairs the metrics of two runs, and measures how far each pair is apart."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.align.names import ModuleMap
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.merging import Indices, Key, Layout, Row, Table
from npu_probe.storage.metrics import INFS, MAX, MEAN, MIN, NANS, NORM, UNCLIPPED, Floats

Mask = NDArray[np.bool_]


class MetricPairing:
    """Which rows of two layouts belong together. The runs may be sharded differently, but a part needs its like."""

    def __init__(self, target: Layout, reference: Layout, pairer: "Pairer") -> None:
        self.layouts = target, reference
        mine, theirs = pairer.places(target), pairer.places_of_reference(reference, target)
        shared = [key for key in mine if key in theirs and _fit(mine[key][1], theirs[key][1])]
        self.keys, paired = shared, set(shared)
        self.only_target = [key for key in mine if key not in paired]
        self.only_reference = [key for key in theirs if key not in paired]
        self.places = tuple(np.array([side[key][0] for key in shared], np.intp) for side in (mine, theirs))
        rows = [(mine[key][1], theirs[key][1]) for key in shared]
        self.sizes = np.array([a.size for a, _ in rows], float)
        self.is_vector = np.array([len(a.shape) < 2 for a, _ in rows], bool)
        self.other_shape = np.array([a.size != b.size for a, b in rows], bool)
        self.same_form = np.array([(a.cuts, a.dtype) == (b.cuts, b.dtype) for a, b in rows], bool)
        self.units = np.array([max(UNITS.get(row.dtype, 0.0) for row in both) for both in rows])
        self.slots = pairer.slots(shared)
        self.gradient_slots = pairer.slots([(metric._replace(quantity="grad"), owner) for metric, owner in shared])
        self._quantities = np.array([metric.quantity for metric, _ in shared], str)
        self._masks: dict[tuple[str, ...], Mask] = {}

    def of(self, *quantities: str) -> Mask:
        if quantities not in self._masks:
            self._masks[quantities] = np.isin(self._quantities, quantities)
        return self._masks[quantities]


def _fit(mine: Row, theirs: Row) -> bool:
    return mine.cuts == theirs.cuts or not (mine.partial or theirs.partial)


class Pairer:
    """Pairs the tables of a step. It gives each metric a slot that lasts over the steps, as gradients come and go."""

    def __init__(self, ranks: Mapping[int, int], quantities: Collection[str], names: ModuleMap | None) -> None:
        self._target_ranks = {theirs: mine for mine, theirs in ranks.items()}
        self._quantities, self._names = quantities, names
        self._slots: dict[Key, int] = {}
        self._last: MetricPairing | None = None

    def __len__(self) -> int:
        return len(self._slots)

    def pair(self, target: Table, reference: Table) -> "Pairs":
        if self._last is None or self._last.layouts != (target.layout, reference.layout):
            self._last = MetricPairing(target.layout, reference.layout, self)
        return Pairs(self._last, target, reference)

    def slots(self, keys: list[Key]) -> Indices:
        return np.array([self._slots.setdefault(key, len(self._slots)) for key in keys], np.intp)

    def places(self, layout: Layout) -> dict[Key, tuple[int, Row]]:
        copies = enumerate(layout.copies.items())
        return {key: (at, layout.rows[rows[0]]) for at, (key, rows) in copies if key[0].quantity in self._quantities}

    def places_of_reference(self, layout: Layout, target: Layout) -> dict[Key, tuple[int, Row]]:
        """The reference's `places`, under the target's names and ranks."""
        subjects, of_target = ({metric.subject for metric, _ in each.copies} for each in (layout, target))
        names = self._names.names(subjects, of_target) if self._names else {}
        places = {}
        for (metric, owner), place in self.places(layout).items():
            rank = None if owner is None else self._target_ranks.get(owner, -1 - owner)
            places[metric._replace(subject=names.get(metric.subject, metric.subject)), rank] = place
        return places


class Pairs:
    """One step of both runs. Each array has an entry for each of `pairing.keys`."""

    def __init__(self, pairing: MetricPairing, target: Table, reference: Table) -> None:
        self.pairing, self.target, self.reference = pairing, target, reference
        self.tables = target, reference
        self.rows = target.once[pairing.places[0]], reference.once[pairing.places[1]]
        mine, theirs = self.rows
        self.mine, self.theirs = target.figures[mine], reference.figures[theirs]
        self.sketches = target.sketches[mine], reference.sketches[theirs]
        self.excused = target.overflow[mine] | reference.overflow[theirs]
        self.nonfinite = target.nonfinite[mine] | reference.nonfinite[theirs]
        self.measured = ~np.isnan(self.mine[:, NANS] + self.theirs[:, NANS]) & ~np.isnan(self.difference[:, 0])
        self.other_counts = (self.mine[:, NANS : INFS + 1] != self.theirs[:, NANS : INFS + 1]).any(1) & self.nonfinite

    @cached_property
    def difference(self) -> Floats:
        """The sketch of target - reference."""
        return self.sketches[0] - self.sketches[1]

    @cached_property
    def identical(self) -> Mask:
        """Which pairs have equal bits. Dividing a loss scale out leaves no fingerprint, so there the figures tell."""
        prints = [
            (self.target.fingerprints[a], self.reference.fingerprints[b]) for a, b in zip(*self.rows, strict=True)
        ]
        equal = np.array([mine == theirs for mine, theirs in prints], bool)
        absent = np.array([None in mine or None in theirs for mine, theirs in prints], bool)
        figures = np.nan_to_num(self.mine[:, :UNCLIPPED]) == np.nan_to_num(self.theirs[:, :UNCLIPPED])
        alike = figures.all(1) & (self.difference == 0).all(1)
        identical: Mask = np.where(absent, alike, equal) & self.pairing.same_form & self.measured
        return identical

    @cached_property
    def norms(self) -> Floats:
        """What reported errors are relative to: the reference's norms, or the target's where those are zero."""
        return np.nan_to_num(np.where(self.theirs[:, NORM] > 0, self.theirs[:, NORM], self.mine[:, NORM]))

    @cached_property
    def smaller_norms(self) -> Floats:
        """What allowances are relative to, so that a verdict does not depend on which run is the reference."""
        return _smaller(self.mine[:, NORM], self.theirs[:, NORM])

    @cached_property
    def distances(self) -> Floats:
        """Estimates of the norm of target - reference. The statistics bound it from below."""
        columns = [NORM, MIN, MAX, MEAN]
        bound = np.nan_to_num(abs(self.mine[:, columns] - self.theirs[:, columns])).max(1, initial=0)
        estimate = np.fmax(np.linalg.norm(self.difference, axis=1), bound)
        return np.where(self.other_counts | self.pairing.other_shape, np.inf, np.where(self.identical, 0, estimate))

    @cached_property
    def unclipped_distances(self) -> Floats:
        """The distances without clipping, which spreads one gradient's error to all. They go with `norms`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            mine, theirs = (figures[:, UNCLIPPED] / figures[:, NORM] for figures in (self.mine, self.theirs))
            undone = np.linalg.norm(self.sketches[0] * (mine / theirs)[:, None] - self.sketches[1], axis=1)
        before = self.mine[:, UNCLIPPED], self.theirs[:, UNCLIPPED]
        from_clipping = self.nonfinite & np.isfinite(before[0]) & ~np.isinf(before[1])
        return np.where(from_clipping, 0, np.where(np.isfinite(undone) & ~self.nonfinite, undone, self.distances))

    @cached_property
    def symmetric_unclipped_distances(self) -> Floats:
        """The same, to go with `smaller_norms`."""
        mine, theirs = self.mine[:, UNCLIPPED], self.theirs[:, UNCLIPPED]
        with np.errstate(divide="ignore", invalid="ignore"):
            factors = theirs / self.theirs[:, NORM] * self.smaller_norms / np.minimum(mine, theirs)
        return self.unclipped_distances * np.where(np.isfinite(factors) & (factors > 0), factors, 1)

    def relative(self, distances: Floats, norms: Floats | None = None) -> Floats:
        norms = self.norms if norms is None else norms
        return np.divide(distances, norms, out=np.where(distances > 0, np.inf, 0.0), where=norms > 0)


def _smaller(a: Floats, b: Floats) -> Floats:
    """The smaller of each two norms, or the larger if that one is zero or absent."""
    a, b = np.nan_to_num(a), np.nan_to_num(b)
    return np.where((a > 0) & (b > 0), np.minimum(a, b), np.maximum(a, b))
