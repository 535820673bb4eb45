"""The verdict on two monitored runs. Shards are merged first, so the runs may have different numbers of ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from npu_probe.analysis.monitored.allowance import MARGIN, DriftAllowance, leading_quantity
from npu_probe.analysis.monitored.culprits import absent_gradient, culprit_of, origin
from npu_probe.analysis.monitored.pairs import Mask, Pairer, Pairs
from npu_probe.analysis.monitored.rows import rows
from npu_probe.analysis.plan import Plan
from npu_probe.analysis.result import Comparison, Coverage, Culprit
from npu_probe.analysis.tables.files import Tables as Files
from npu_probe.collector import collector_paused
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.merging import Table, Tables
from npu_probe.storage.metrics import Floats, recorded_quantities

_WARM_UP = 20  # steps before the chosen ones, which tell how far the runs have drifted by then
_TOO_FAR = 1 / MARGIN  # from this level on, a gradient could be missing and pass


def compare_monitored(
    plan: Plan, files: Sequence[Files] = (), progress: Callable[[int, int], object] | None = None
) -> Comparison:
    judge, choice = _StepComparer(plan), plan.choice
    for step in sorted(set[int]().union(*choice.skipped.values()))[-_WARM_UP:] if not plan.exact else ():
        judge.warm_up(step)
    for done, (step, their_step) in enumerate(choice.whole_steps.pairs.items(), 1):
        if judge.result.culprits and not files:
            judge.result.notes.append(f"Steps from {step} on were not compared: they inherit the error.")
            break
        with collector_paused():
            for row in judge.compare(step, their_step, detailed=bool(files)):
                for file in files:
                    file.write(row)
        if progress is not None:
            progress(done, len(choice.whole_steps.pairs))
    return judge.result


class _StepComparer:
    """Compares the steps in order, and gathers the result."""

    def __init__(self, plan: Plan) -> None:
        self.result = Comparison()
        self._exact = plan.exact
        mine, theirs = recorded_quantities(plan.target), recorded_quantities(plan.reference)
        if alone := mine ^ theirs:
            uncompared = f"Only one run records {', '.join(sorted(alone))}, so that was not compared."
            # Whatever else a step computes shows in its gradients or its parameters.
            if {"grad", "param"} <= mine & theirs:
                self.result.notes.append(uncompared)
            else:
                self.result.gaps.append(f"{uncompared} Monitor both runs with quantities={sorted(mine | theirs)}.")
        if neither := sorted({"grad", "param"} - mine - theirs):
            self.result.notes.append(f"Neither run records {' or '.join(neither)}, so a fault there may not show.")
        choice = plan.choice
        self._target = Tables(plan.target, choice.target_ranks, sketched=True)
        self._reference = Tables(plan.reference, choice.reference_ranks, sketched=True)
        self._noise = None if plan.noise is None else Tables(plan.noise, sketched=True)
        # Each rank has data of its own, which pairs only if the data is split in the same way.
        same_split = len(choice.target_ranks) == len(choice.reference_ranks)
        self._pairer = Pairer(choice.ranks if same_split else {}, mine & theirs, plan.map)
        self._noise_pairer = Pairer({rank: rank for rank in choice.reference_ranks}, mine & theirs, None)
        self._rename = plan.map.rename if plan.map else str
        self._allowance = DriftAllowance()
        self._has_drifted = self._lacks_a_step = self._has_undecided = self._is_noisy = False

    def _pairs(self, step: int, their_step: int) -> Pairs | None:
        mine, theirs = self._target.read(step), self._reference.read(their_step)
        if mine is None or theirs is None:
            if (mine or theirs) and not self._lacks_a_step:
                self._lacks_a_step = True
                self.result.gaps.append(
                    f"Only the {'target' if mine else 'reference'} has metrics in step {step}. "
                    "Monitor both runs with the same `interval`, or choose the other steps with --steps."
                )
            return None
        pairs = self._pairer.pair(mine, theirs)
        self._allowance.make_room(len(self._pairer))
        return pairs

    def warm_up(self, step: int) -> None:
        if (pairs := self._pairs(step, step)) is not None:
            self._allowance.learn(pairs)

    def compare(self, step: int, their_step: int, detailed: bool) -> Iterator[list[str | int | float | None]]:
        if (pairs := self._pairs(step, their_step)) is None:
            return
        allowance, pairing = self._allowance, pairs.pairing
        noise = self._noise_errors(pairs)
        added = allowance.added(pairs, pairs.distances)
        leading = leading_quantity(pairs)
        usual_noise = float(np.median(noise[leading])) if leading.any() else 0.0
        if usual_noise > _TOO_FAR and not self._is_noisy:
            self._is_noisy = True
            self.result.notes.append(_noisy(step, usual_noise))
        limits = allowance.limits(pairs, _unit(pairs), added)
        allowed = np.maximum(limits.allowed, MARGIN * noise * pairs.smaller_norms)
        ceiling = np.maximum(limits.ceiling, MARGIN * noise * pairs.smaller_norms)
        judged = pairs.measured & (pairing.same_form if self._exact else True) | pairing.other_shape
        if self._exact:
            over = over_unclipped = judged & ~pairs.identical
            undecided = np.zeros_like(over)
        else:
            # Signs and ratios flip at any error, so what they come from is judged. A scaler's overflow is taken back.
            erratic = pairing.of("sign_agreement", "ratio")
            judged = judged & (~erratic | pairs.identical | pairing.of("exp_avg").any())
            excused = pairs.excused & (pairs.target.skipped == pairs.reference.skipped)
            strict = judged & ~excused & ~erratic & (pairs.nonfinite | (not self._has_drifted))
            over_unclipped = strict & (pairs.symmetric_unclipped_distances > allowed)
            over = strict & (added > allowed) | over_unclipped & pairing.of("grad")
            undecided = strict & ~over & (added > ceiling) & (not self._is_noisy)
        culprit = None
        if not self.result.culprits:
            culprit = absent_gradient(pairs) or self._origin(pairs, over, over_unclipped, added)
            self._add(pairs, judged, culprit)
        if undecided.any() and not (self.result.culprits or self._has_undecided):
            self._has_undecided = True
            self.result.gaps.append(_undecided(pairs, undecided))
        allowance.learn(pairs)
        if allowance.level > max(_TOO_FAR, MARGIN * usual_noise) and not self._has_drifted:
            self._has_drifted = True
            self.result.gaps += [_drifted(step, allowance.level)] * (not self.result.culprits)
        if detailed:
            yield from rows(pairs, judged & ~undecided, over, culprit)

    def _origin(self, pairs: Pairs, over: Mask, over_unclipped: Mask, added: Floats) -> Culprit | None:
        if not over.any():
            return None
        if self._exact:
            at = int(over.argmax())
            metric, error = pairs.pairing.keys[at][0], float(pairs.relative(pairs.distances)[at])
            rank = pairs.target.holder(int(pairs.rows[0][at]))
            return culprit_of(metric, pairs.target.step, rank, "bits", f"{metric.name} has other bits.", error)
        return origin(pairs, over, over_unclipped, added, self._allowance.update_sizes(pairs))

    def _noise_errors(self, pairs: Pairs) -> Floats:
        """How far a second healthy run is from the reference, relatively."""
        healthy = None if self._noise is None else self._noise.read(pairs.reference.step)
        if healthy is None:
            return np.zeros(len(pairs.norms))
        other = self._noise_pairer.pair(healthy, pairs.reference)
        errors = np.nan_to_num(other.relative(other.distances), posinf=0)
        found = {
            (self._rename(metric.subject), metric.quantity): error
            for (metric, _), error in zip(other.pairing.keys, errors, strict=True)
        }
        own = np.array([found.get(metric[:2], 0.0) for metric, _ in pairs.pairing.keys])
        for quantity in {metric.quantity for metric, _ in other.pairing.keys}:  # one sample of each is too few
            mask = pairs.pairing.of(quantity)
            own[mask] = np.maximum(own[mask], np.median(errors[other.pairing.of(quantity)]))
        return own

    def _add(self, pairs: Pairs, judged: Mask, culprit: Culprit | None) -> None:
        result, pairing = self.result, pairs.pairing
        unchecked = [
            *pairing.only_target,
            *pairing.only_reference,
            *(pairing.keys[at] for at in np.flatnonzero(~judged)),
        ]
        examples = [f"{metric.name} (step {pairs.target.step})" for metric, _ in unchecked[:3]]
        paired, alone = 2 * len(pairing.keys), len(pairing.only_target) + len(pairing.only_reference)
        result.coverage.add(Coverage(paired + alone, paired, 2 * int(judged.sum()), 0, examples))
        if not pairs.identical[judged].all():
            result.same_bits = False
            weights = judged & pairing.of("param") & np.isfinite(pairs.distances)
            weights = weights if weights.any() else judged & np.isfinite(pairs.distances)
            if norm := np.linalg.norm(pairs.norms[weights]):
                result.largest_error = max(result.largest_error, float(np.linalg.norm(pairs.distances[weights]) / norm))
        result.culprits = [culprit] if culprit else []


def _unit(pairs: Pairs) -> float:
    """One rounding of the coarser run."""
    return max(UNITS.get(_prevailing_dtype(table), UNITS["float32"]) for table in pairs.tables)


def _prevailing_dtype(table: Table) -> str:
    return table.computed_in or Counter(row.dtype for row in table.rows).most_common(1)[0][0]


def _undecided(pairs: Pairs, undecided: Mask) -> str:
    first, others = pairs.pairing.keys[int(undecided.argmax())][0], int(undecided.sum()) - 1
    step = pairs.target.step
    return (
        f"In step {step}, {first.name}{f' and {others:,} more' if others else ''} differed so much that zeros would be "
        "as close, and drift may explain that. Give a second healthy run as --noise, or capture both runs with "
        f"`npu-probe run -o NEW_DUMP --steps {step} -- YOUR_COMMAND` and compare those."
    )


def _noisy(step: int, level: float) -> str:
    return (
        f"By step {step} the two healthy runs are {level:.0%} apart themselves. From there on, a gradient of zeros "
        "could pass, so the verdict says only that the target varies no more than they do."
    )


def _drifted(step: int, level: float) -> str:
    earlier = f", or compare with --steps 0-{step - 1}" if step else ""
    return (
        f"By step {step} the runs have drifted {level:.0%} apart, with no jump to blame. From there on, only a NaN "
        f"or a missing gradient shows. Give a second healthy run as --noise{earlier}."
    )
