"""A comparison's dumps and flags, and the comparing of its steps in this process."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from npu_probe.analysis.align.names import MapSource, ModuleMap
from npu_probe.analysis.align.ranks import merged_views
from npu_probe.analysis.align.steps import with_joined_steps
from npu_probe.analysis.align.view import View, view_of
from npu_probe.analysis.choice import Choice, Wanted
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.phrases import some
from npu_probe.analysis.step_comparison import ComparedStep, StepResult, Tolerance, compare_step
from npu_probe.analysis.thresholds import LEAST_CEILING
from npu_probe.config.values import globs
from npu_probe.errors import ConfigError, DumpError
from npu_probe.interop.loading import load
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run

Dump = str | os.PathLike[str] | Run


class Observer(Protocol):
    """Sees each step in detail, and keeps none."""

    @property
    def wants_more(self) -> bool:
        """Whether to go on after the verdict is known."""

    def add(self, step: int, rank: int, compared: ComparedStep) -> None: ...


@dataclass
class Plan:
    target: Run
    reference: Run
    choice: Choice
    noise: Run | None
    map: ModuleMap | None
    tolerance: Tolerance

    @property
    def exact(self) -> bool:
        return self.tolerance.exact

    @property
    def suits_workers(self) -> bool:
        is_read_as_written = all(run.is_as_written for run in (self.target, self.reference))
        return is_read_as_written and not (self.noise or self.map or any(self.tolerance) or self.choice.renumbers_steps)

    def views(self, rank: int, step: int, their_step: int) -> tuple[View, View]:
        """A step of one of the target's ranks and its partner, or of both whole jobs if their ranks are merged."""
        if self.choice.merges:
            rename = self.map.rename if self.map else str
            return merged_views(self.target, step, self.reference, their_step, rename, self.exact)
        return view_of(self.target, step, rank), view_of(self.reference, their_step, self.choice.ranks[rank])


def make_plan(
    target: Dump,
    reference: Dump,
    *,
    noise: Dump | None = None,
    map: MapSource | None = None,
    exact: bool = False,
    rtol: float | None = None,
    accept: str | Sequence[str] | None = None,
    steps: Wanted = None,
    ranks: Wanted = None,
    reference_steps: Wanted = None,
    reference_ranks: Wanted = None,
) -> Plan:
    if exact and noise is not None:
        raise ConfigError("`exact` allows no variation, and `noise` allows some. Give only one of them.")
    tolerance = make_tolerance(exact, rtol, accept)
    mine, theirs, healthy = load(target), load(reference), None if noise is None else load(noise)
    if len({run.header().summary_version for run in (mine, theirs, healthy or mine)}) > 1:
        raise DumpError("The dumps define their summaries differently. Record them with one release of npu_probe.")
    if len({is_monitored(run) for run in (mine, theirs, healthy or mine)}) > 1:
        raise DumpError("A monitored run and a capture hold different things. Record all of the runs in one way.")
    if steps is None and reference_steps is None and healthy is None:
        mine, theirs = with_joined_steps(mine, theirs)
    choice = Choice(mine, theirs, steps, ranks, reference_steps, reference_ranks)
    if healthy is not None:
        _check_noise(healthy, mine, choice)
    return Plan(mine, theirs, choice, healthy, None if map is None else ModuleMap(map), tolerance)


def make_tolerance(exact: bool, rtol: float | None, accept: str | Sequence[str] | None) -> Tolerance:
    if rtol is not None and (exact or type(rtol) not in (int, float) or not 0 < rtol <= LEAST_CEILING):
        remedy = (
            "Give only one of them." if exact else f"Give a number above 0 and up to {LEAST_CEILING}, or use `accept`."
        )
        raise ConfigError(f"`rtol` cannot be {rtol!r}{' with `exact`' * exact}. {remedy}")
    try:
        return Tolerance(exact, rtol, globs(accept or ()))
    except ValueError as error:
        raise ConfigError(f"`accept` cannot be {accept!r}. {error}") from None


def _noise_rank(noise: Run, rank: int, choice: Choice) -> int:
    return noise.ranks[0] if len(noise.ranks) == len(choice.ranks) == 1 else choice.ranks[rank]


def _check_noise(noise: Run, target: Run, choice: Choice) -> None:
    remedy = "Record a second healthy run as you did the reference."
    if noise.path.resolve() == target.path.resolve():
        raise ConfigError(f"`noise` is the target itself, which would excuse every difference. {remedy}")
    if choice.merges and len(noise.ranks) > 1:
        raise ConfigError("With merged ranks, `noise` must be one process. Make that the reference, and repeat it.")
    if noise.header().config.get("task") == "structure":
        raise DumpError(f"The noise run {noise.path} holds only structure. {remedy}")
    for rank, steps in choice.steps.items():
        other = _noise_rank(noise, rank, choice)
        if absent := sorted({*steps.values()} - {*noise.steps_of(other)}):
            raise DumpError(f"The noise run {noise.path} has no step {some(absent)} on rank {other}. {remedy}")


class Steps:
    """Steps must come in order. With `catch_up`, those left out are read too, for how far they moved the weights."""

    def __init__(self, plan: Plan, observers: Sequence[Observer] = (), catch_up: bool = False) -> None:
        self.diverged_before: list[int] = []  # steps that were left out, and have culprits
        self._plan, self._observers = plan, observers
        self._drifts = {rank: Drift() for rank in plan.choice.ranks}
        self._skipped = {rank: list(steps) for rank, steps in plan.choice.skipped.items() if catch_up}

    def compare(self, step: int) -> Iterator[StepResult]:
        for rank, steps in self._plan.choice.steps.items():
            if step in steps:
                self._catch_up(rank, step)
                yield self._compare(rank, step, steps[step], self._observers)

    def _catch_up(self, rank: int, step: int) -> None:
        skipped = self._skipped.get(rank, [])
        while skipped and skipped[0] < step:
            earlier = skipped.pop(0)
            if self._compare(rank, earlier, earlier, ()).culprits:
                self._drifts[rank] = Drift()  # what a bug has moved is no rounding
                self.diverged_before.append(earlier)
                skipped.clear()

    def _compare(self, rank: int, step: int, their_step: int, observers: Sequence[Observer]) -> StepResult:
        plan, noise = self._plan, None
        if plan.noise is not None:
            noise = view_of(plan.noise, their_step, _noise_rank(plan.noise, rank, plan.choice))
        mine, theirs = plan.views(rank, step, their_step)
        compared = compare_step(mine, theirs, self._drifts[rank], tolerance=plan.tolerance, noise=noise, names=plan.map)
        self._drifts[rank] = compared.drift
        for observer in observers:
            observer.add(step, rank, compared)
        return compared.result
