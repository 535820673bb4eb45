"""Adds up the steps that a verdict rests on."""

import itertools
import math
import shlex
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase

from npu_probe.analysis.plan import Plan
from npu_probe.analysis.result import Comparison, Culprit, LogProbabilities, Ranked, Resolution, TokenScore
from npu_probe.analysis.step_comparison import StepResult, rounded_up
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.format import FORMAT_NAME

_MOST_GAPS = 5
_MOST_NAMED = 3


class Totals:
    """What the steps so far have shown, apart from their culprits."""

    def __init__(self) -> None:
        self._resolutions: Counter[float] = Counter()
        self._weakest: dict[str, tuple[float, str]] = {}
        self._added: dict[tuple[str, str], float] = {}
        self._accepted: dict[str, Culprit] = {}
        self._choices, self._first_choice = 0, ""
        self._unchecked = self._follower = ""
        self._loss_scale: tuple[str, bool] | None = None
        self._unit = 0.0
        self._tokens = 0
        self._scores: list[TokenScore] = []

    def add(self, result: Comparison, step: StepResult) -> None:
        result.coverage.add(step.coverage)
        result.gaps = (result.gaps + step.gaps)[:_MOST_GAPS]
        result.notes += [note for note in step.notes if note not in result.notes]
        result.largest_error = max(result.largest_error, step.largest_error)
        result.map |= step.map
        result.same_bits &= step.same_bits
        result.followed |= bool(step.follower)
        for phase, weakest in step.weakest.items():
            self._weakest[phase] = max(weakest, self._weakest.get(phase, weakest))
        for key, error in step.added.items():
            self._added[key] = max(error, self._added.get(key, 0.0))
        for culprit in step.accepted:
            self._accepted.setdefault(culprit.module, culprit)
        self._tokens += step.tokens
        self._scores += step.scores
        self._resolutions.update(step.resolutions)
        self._choices += len(step.choices)
        self._first_choice = self._first_choice or next(iter(step.choices), "")
        self._unchecked, self._follower = self._unchecked or step.unchecked, self._follower or step.follower
        self._loss_scale, self._unit = step.loss_scale or self._loss_scale, max(self._unit, step.unit)

    def finish(self, result: Comparison, plan: Plan) -> None:
        if ordered := sorted(self._resolutions.items()):
            counts = itertools.accumulate(count for _, count in ordered)
            half = self._resolutions.total() / 2
            typical = next(size for (size, _), count in zip(ordered, counts, strict=True) if count >= half)
            by_phase = {phase: rounded_up(size) for phase, (size, _) in self._weakest.items()}
            phase = max(by_phase, key=by_phase.__getitem__)
            where = f"{self._weakest[phase][1] or 'the top level'} ({phase})"
            result.resolution = Resolution(typical, by_phase[phase], where, by_phase)
        if differences := [abs(each.difference) for each in self._scores]:
            result.logprobs = LogProbabilities(sum(differences) / len(differences), max(differences), self._scores)
        if self._tokens:
            inferred = f"The runs lay their tokens out differently, and {self._tokens:,} were matched by their ids."
            result.notes.insert(
                0, f"{inferred} Only the edges of modules were compared, and no code outside the model."
            )
        ranked = sorted(self._added.items(), key=lambda each: -each[1])
        result.ranking = [Ranked(*key, error, -20 * math.log10(error)) for key, error in ranked if error]
        if (count := result.coverage.uncovered) and (self._unchecked or not (result.gaps or result.culprits)):
            result.gaps.append(f"{count:,} {'call' if count == 1 else 'calls'} could not be checked. {self._unchecked}")
        if self._loss_scale is not None:
            sentence, is_divided_out = self._loss_scale
            if is_divided_out:
                result.notes.append(f"{sentence}. Gradients were compared without that.")
            else:
                remedy = "Record the optimizer's step too, with `npu-probe run --step-on optimizer`."
                result.gaps.append(f"{sentence}, and no recorded step divides that out again. {remedy}")
        result.notes += [*self._of_following(result, plan), *self._of_accepted(plan.tolerance.accept)]

    def _of_following(self, result: Comparison, plan: Plan) -> Iterator[str]:
        runs = {"target": plan.target, "reference": plan.reference}
        if self._follower:
            yield f"The {self._follower} followed the other run, so each module's error is its own."
            yield from (each for each in runs[self._follower].warnings if "follow" in each or "by itself" in each)
        if self._choices:
            count = f"{self._choices:,} {'choice' if self._choices == 1 else 'choices'}"
            yield f"Left to itself, it would have made {count} otherwise. The first is {self._first_choice}"
        is_ours = all(run.header().format == FORMAT_NAME for run in runs.values())
        if is_ours and not (self._follower or result.culprits or result.same_bits) and self._unit >= UNITS["float16"]:
            target, reference = (str(run.path) for run in runs.values())
            first = shlex.join(["npu-probe", "run", "-o", target, "--overwrite", "--task", "tensor", "--level", "L0"])
            second = shlex.join(["npu-probe", "run", "-o", reference, "--overwrite", "--follow", target])
            yield f"To find smaller faults, let the reference follow: `{first} -- ...`, then `{second} -- ...`."

    def _of_accepted(self, patterns: tuple[str, ...]) -> Iterator[str]:
        if accepted := sorted(self._accepted.values(), key=lambda culprit: -culprit.error):
            named = ", ".join(f"{each.module or 'the top level'} ({each.error:.1e})" for each in accepted[:_MOST_NAMED])
            more = f" and {len(accepted) - _MOST_NAMED:,} more" if len(accepted) > _MOST_NAMED else ""
            yield f"Differences were accepted in {named}{more}."
        for pattern in patterns:
            if not any(
                fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*") for module in self._accepted
            ):
                yield f"There was nothing to accept in {pattern!r}."
