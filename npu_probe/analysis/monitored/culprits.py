"""Picks the origin among the metrics that differ in a step, and says what is wrong with it."""

import math

import numpy as np

from npu_probe.analysis.monitored.pairs import Mask, Pairs
from npu_probe.analysis.patterns import factor_between
from npu_probe.analysis.result import Culprit
from npu_probe.config import QUANTITIES
from npu_probe.storage.merging import Table
from npu_probe.storage.metrics import INFS, NANS, OF_PASSES, Floats, Metric

_LEADING = 0.25  # of the largest error: a metric that is off by less is not the origin
_OUTLIER = 10
_MOST_GAIN = 30  # from a weight's relative error to that of the gradients


def culprit_of(metric: Metric, step: int, rank: int, cause: str, detail: str, error: float = math.inf) -> Culprit:
    return Culprit(metric.name, metric.module, metric.quantity, metric.phase, step, rank, None, error, 0, cause, detail)


def counts(figures: Floats) -> str:
    found = ((figures[NANS], "NaN"), (figures[INFS], "Inf"))
    return " and ".join(f"{int(count):,} {kind}" for count, kind in found if count > 0) or "no NaN or Inf"


def absent_gradient(pairs: Pairs) -> Culprit | None:
    """The culprit for a gradient that only one run has, of a parameter that both know."""
    pairing, target = pairs.pairing, pairs.target
    known = {metric.subject for metric, _ in pairing.keys}
    sides = {"reference": pairing.only_target, "target": pairing.only_reference}
    cut_differently = set(pairing.only_target) & set(pairing.only_reference)
    for side, keys in sides.items():
        for key in reversed(keys):
            metric = key[0]
            if metric.quantity == "grad" and metric.subject in known and key not in cut_differently:
                detail = f"{metric.subject} has no gradient in the {side}: it is frozen, unused or cut off there."
                return culprit_of(metric, target.step, target.holder(0), "absent", detail)
    return None


def origin(pairs: Pairs, over: Mask, over_unclipped: Mask, added: Floats, update_sizes: Floats) -> Culprit:
    """The culprit among `over`. Weights that no update explains come first, then the quantities in a step's order."""
    pairing, errors = pairs.pairing, pairs.relative(added)
    wrong = _wrong_weights(pairs, added, update_sizes) | pairing.of("param") & pairing.other_shape
    effects = pairs.relative(pairs.unclipped_distances)[over_unclipped & pairing.of(*OF_PASSES)]
    wrong &= over | (errors > min(1, np.median(effects)) / _MOST_GAIN if effects.size else False)
    if wrong.any():
        at = int(np.where(wrong, errors, -1).argmax())
        return _describe(pairs, at, errors, "weight", "by more than an update explains, so it differed beforehand")
    quantity = next(each for each in QUANTITIES if (over & pairing.of(each)).any())
    among = pairing.of(quantity)
    if quantity == "grad" and not (over_unclipped & among).any():
        return _describe(pairs, _first(over & among, errors, True), errors, "clipping", "but not before clipping")
    if quantity == "grad":
        over, errors = over_unclipped, pairs.relative(pairs.unclipped_distances)
    at = _first(over & among, errors, backwards=quantity.endswith("grad"), by_size=quantity != "activation")
    count, total = int((over & among).sum()), int(among.sum())
    if quantity not in OF_PASSES:
        own = pairing.of("grad") & (pairing.slots == pairing.gradient_slots[at])
        if (own & pairs.measured).any():
            remark = "though its gradient agrees: look at the optimizer and its options"
        else:
            remark = "and its gradient was not compared: look at that, and at the optimizer"
        return _describe(pairs, at, errors, "update", remark)
    if count == total > 1:
        return _describe(
            pairs, at, errors, "computation", "as do all the others: look at the data and the forward pass"
        )
    return _describe(pairs, at, errors, "computation", f"and {count - 1:,} of the {total - 1:,} others differ too")


def _first(candidates: Mask, errors: Floats, backwards: bool, by_size: bool = True) -> int:
    leading = np.flatnonzero(candidates & (errors >= _LEADING * errors[candidates].max() if by_size else True))
    return int(leading[-1 if backwards else 0])


def _wrong_weights(pairs: Pairs, added: Floats, update_sizes: Floats) -> Mask:
    """The parameters that differ by more than an update explains.

    `param` is read after the update, so a weight that was wrong from the start shows after its gradients do.
    An update moves all parameters alike: by equal amounts under Adam, and in step with their gradients under SGD.
    """
    pairing = pairs.pairing
    weights: Mask = pairing.of("param") & np.isfinite(added) & (added > 0)
    if not weights.any():
        return weights
    if np.linalg.norm(added[weights]) > np.linalg.norm(pairs.norms[pairing.of("param")]) / 2:
        suspects = weights & (pairs.relative(added) > 0.5)
    else:
        suspects = weights & _stands_out(added / np.sqrt(np.maximum(pairing.sizes, 1)), pairing.of("param"))
    by_slot = dict(zip(pairing.slots[pairing.of("grad")], pairs.distances[pairing.of("grad")], strict=True))
    gradients = np.array([by_slot.get(slot, np.nan) for slot in pairing.gradient_slots])
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = added / gradients
    known = ratios[pairing.of("param") & np.isfinite(ratios)]
    like_sgd = len(known) > 1 and known.max() < 2 * known.min()
    found: Mask = suspects & ~(added < _OUTLIER * update_sizes) & (not like_sgd)
    return found


def _stands_out(sizes: Floats, among: Mask) -> Mask:
    found: Mask = sizes > _OUTLIER * np.median(sizes[among])
    return found


def _describe(pairs: Pairs, at: int, errors: Floats, cause: str, remark: str) -> Culprit:
    metric, row = pairs.pairing.keys[at][0], int(pairs.rows[0][at])
    target, reference, error = pairs.target, pairs.reference, float(errors[at])
    detail = f"{metric.name} differs, {remark}."
    if pairs.pairing.other_shape[at]:
        shapes = list(target.rows[row].shape), list(reference.rows[pairs.rows[1][at]].shape)
        cause, detail = "shape", f"{metric.name} has shape {shapes[0]}, and in the reference {shapes[1]}."
    elif pairs.other_counts[at] and not pairs.excused[at]:
        cause = "nonfinite"
        detail = f"{metric.name} has {counts(pairs.mine[at])}, and in the reference {counts(pairs.theirs[at])}."
    elif target.skipped != reference.skipped:
        cause, detail = "skipped", f"Only the {'target' if target.skipped else 'reference'} skipped this update."
    elif cause == "computation" and (factor := _factor(pairs, at)) is not None:
        cause, detail = "scale", f"{metric.name} is {factor:.3g} times the reference's, {remark}."
    return culprit_of(metric, target.step, target.holder(row), cause, detail, error)


def _factor(pairs: Pairs, at: int) -> float | None:
    mine, theirs = (_before_clipping(table, rows[at]) for table, rows in zip(pairs.tables, pairs.rows, strict=True))
    return factor_between(mine, theirs, 0.1) if pairs.pairing.sizes[at] > 1 else None


def _before_clipping(table: Table, row: int) -> Floats:
    norm, *_, unclipped = table.figures[row]
    sketch: Floats = table.sketches[row] * (unclipped / norm if norm > 0 and math.isfinite(unclipped) else 1)
    return sketch
