"""`compare`: the verdict on two runs."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from npu_probe.analysis.align.names import MapSource, ModuleMap, save_map
from npu_probe.analysis.checkpoints import compare_checkpoints
from npu_probe.analysis.choice import Wanted
from npu_probe.analysis.explain.across_ranks import Arising, across_ranks
from npu_probe.analysis.monitored.comparison import compare_monitored
from npu_probe.analysis.phrases import some
from npu_probe.analysis.plan import Dump as Dump
from npu_probe.analysis.plan import Observer, Plan, Steps, make_plan, make_tolerance
from npu_probe.analysis.recapture import MOST_STEPS, recapture_note, recapture_options
from npu_probe.analysis.result import Comparison, Coverage, Culprit
from npu_probe.analysis.tables.files import Tables, open_tables
from npu_probe.analysis.totals import Totals
from npu_probe.analysis.workers import WorkerError, Workers, worker_count
from npu_probe.collector import collector_paused
from npu_probe.errors import ConfigError
from npu_probe.storage import format as fmt
from npu_probe.storage.checkpoints import is_checkpoint
from npu_probe.storage.metrics import is_monitored
from npu_probe.storage.reader import Run

Progress = Callable[[int, int], object]


def compare(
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
    csv: str | os.PathLike[str] | None = None,
    xlsx: str | os.PathLike[str] | None = None,
    write_map: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Find where `target` parts from `reference`. Each process holds one step of one rank at a time.

    They may also be two checkpoints: safetensors files, or folders of them.
    `noise` is a second healthy run, the measure of normal variation. `exact` demands equal bits.
    `rtol` is the error that a call or weight may add. `accept` has globs of modules whose differences are known.
    `map` is a file or dict from the target's module paths to the reference's. `write_map` gets those that paired.
    `steps` and `ranks` choose on both sides, unless `reference_steps` or `reference_ranks` name others to pair with.
    `csv` and `xlsx` are files to write, with a row for each value.
    `workers` is the number of processes that share the ranks; by default it follows from the size of the dumps.
    `progress(done, total)` is called as the steps of each rank are finished.
    """
    if workers is not None and (type(workers) is not int or workers < 1):
        raise ConfigError(f"`workers` cannot be {workers!r}. Give a whole number from 1 up, or leave it out.")
    chosen = {"steps": steps, "ranks": ranks, "reference_steps": reference_steps, "reference_ranks": reference_ranks}
    result: Comparison
    if is_checkpoint(target) or is_checkpoint(reference):
        if given := [
            name for name, each in {**chosen, "noise": noise, "csv": csv, "xlsx": xlsx}.items() if each is not None
        ]:
            raise ConfigError(f"`{given[0]}` is for runs. Leave it out to compare checkpoints.")
        names = None if map is None else ModuleMap(map)
        result = compare_checkpoints(target, reference, names, make_tolerance(exact, rtol, accept))
    else:
        plan = make_plan(target, reference, noise=noise, map=map, exact=exact, rtol=rtol, accept=accept, **chosen)
        with open_tables(csv, xlsx) as tables:
            if is_monitored(plan.target):
                return carry_out_monitored(plan, tables, progress)
            result = carry_out(plan, tables, workers, progress)
    if write_map is not None:
        save_map(result.map, Path(write_map))
    return result


def carry_out(
    plan: Plan, observers: Sequence[Observer] = (), workers: int | None = None, progress: Progress | None = None
) -> Comparison:
    # Steps that were left out are read only if there is a finding, which their rounding might explain.
    skips = any(plan.choice.skipped.values()) and not plan.exact
    result = _quickest_walk(plan, workers, progress) if skips or not observers else None
    catch_up = skips and result is not None and bool(result.culprits)
    if result is None or observers or catch_up:
        steps = Steps(plan, observers, catch_up)
        result = _walk(plan, steps, progress, observers)
        if steps.diverged_before:
            result.notes.append(f"The runs part already in step {min(steps.diverged_before)}, which was left out.")
    return _concluded(plan, result)


def carry_out_monitored(plan: Plan, tables: Sequence[Tables] = (), progress: Progress | None = None) -> Comparison:
    return _concluded(plan, compare_monitored(plan, tables, progress))


def _concluded(plan: Plan, result: Comparison) -> Comparison:
    result.culprits = _distinct(result.culprits)
    if result.followed:  # none causes another, and the largest matters most
        result.culprits.sort(key=lambda culprit: -culprit.error)
    result.gaps = list(dict.fromkeys([*_gaps(plan, result), *result.gaps]))
    if result.gaps and not result.coverage.uncovered:  # a missing step, say, counts as one call that was not checked
        result.coverage.total += bool(result.coverage.total)
    result.notes = [*(plan.map.unmatched() if plan.map else ()), *result.notes, *plan.choice.notes()]
    if plan.noise is not None and not plan.noise.complete:
        result.notes.append("The noise run is not whole, so it may show too little variation.")
    result.notes += _compiled_notes(result.coverage, [*plan.target.warnings, *plan.reference.warnings])
    result.notes += _environment_differences(plan.target, plan.reference)
    return result


def _quickest_walk(plan: Plan, workers: int | None, progress: Progress | None) -> Comparison:
    runs, ranks = (plan.target, plan.reference), plan.choice.ranks
    count = worker_count(*runs, len(ranks)) if workers is None else min(workers, len(ranks))
    if count > 1 and plan.suits_workers:
        # Whatever stopped a worker will either show here with its own message, or not happen at all.
        with contextlib.suppress(WorkerError), contextlib.closing(Workers(*runs, ranks, count)) as pool:
            return _walk(plan, pool, progress)
    return _walk(plan, Steps(plan), progress)


def _walk(
    plan: Plan, ranks: Steps | Workers, progress: Progress | None, observers: Sequence[Observer] = ()
) -> Comparison:
    """The verdict rests on the steps up to the first in which any rank has a culprit, or on all if a run followed."""
    result, sums = Comparison(), Totals()
    unsettled: dict[tuple[int, int], list[str]] = {}
    steps = sorted(set[int]().union(*plan.choice.steps.values()))
    done, total = 0, sum(map(len, plan.choice.steps.values()))
    for step in steps:
        is_over = bool(result.culprits) and not result.followed
        if is_over and not any(observer.wants_more for observer in observers):
            break
        found: list[tuple[Culprit, Arising]] = []
        present = [rank for rank, chosen in plan.choice.steps.items() if step in chosen]
        with collector_paused():
            for rank, outcome in zip(present, ranks.compare(step), strict=False):
                if not is_over:
                    sums.add(result, outcome)
                    found += zip(outcome.culprits, outcome.arisings, strict=True)
                    if outcome.unsettled and len(unsettled) < MOST_STEPS:
                        unsettled[step, rank] = outcome.unsettled
                done += 1
                if progress is not None:
                    progress(done, total)
        if found:
            _name_culprits(result, found)
        if found and result.culprits and not result.followed and step != steps[-1]:
            result.notes.append(
                f"Steps after {step} were not {'judged' if observers else 'compared'}: they inherit its errors."
            )
    sums.finish(result, plan)
    with collector_paused():
        result.recapture = recapture_options(plan, unsettled, result.map)
    if result.recapture:
        result.notes.append(recapture_note(result.recapture))
    return result


def _name_culprits(result: Comparison, found: list[tuple[Culprit, Arising]]) -> None:
    if result.followed:  # each rank was given its leader's values
        result.culprits += [culprit for culprit, _ in found]
        return
    result.culprits, consequences = across_ranks(found)
    if consequences:
        first, others = consequences[0], some(sorted({culprit.rank for culprit in consequences}))
        result.notes.append(f"Later differences on rank {others}, from {first.name} on, are taken for consequences.")


def _distinct(culprits: list[Culprit]) -> list[Culprit]:
    """A fault shows again in each call of its module, in its backward pass and on each rank."""
    first: dict[object, Culprit] = {}
    for culprit in culprits:
        first.setdefault(culprit.module or (culprit.source, culprit.cause), culprit)
    return list(first.values())


def _gaps(plan: Plan, result: Comparison) -> Iterator[str]:
    for side, run in (("target", plan.target), ("reference", plan.reference)):
        show = shlex.join(["npu-probe", "show", str(run.path)])
        if not run.complete:
            reasons = [warning for warning in run.warnings if "incomplete" in warning] or run.warnings
            yield f"The {side} is not whole. {' '.join(reasons[:1])} Record it again; to see what it has: {show}"
        for warning in [each for each in run.warnings if fmt.NOT_EVEN_BOUNDARY in each][:1]:
            yield f"In the {side}, compiled code was not checked. {warning}"
        if run.header().config.get("task") == "structure":
            yield f"The {side} holds only structure. To compare values, use `npu-probe run --task statistics`."
        elif not run.steps:
            yield f"The {side} has no records. {' '.join(run.warnings[:1])} To see why: {show}"
    yield from plan.choice.gaps()
    coverage, dumps = result.coverage, [str(plan.target.path), str(plan.reference.path)]
    if coverage.uncovered and is_monitored(plan.target):
        yield f"{coverage.uncovered:,} calls could not be checked, such as {', '.join(coverage.uncovered_examples)}."
    elif coverage.total and not coverage.judged and not coverage.uncovered:
        command = shlex.join(["npu-probe", "compare", *dumps, "--csv", "calls.csv"])
        yield f"No call could be checked. To see each: {command}"
    elif plan.target.steps and plan.reference.steps and not any(plan.choice.steps.values()):
        yield "No step was compared. Choose them with --steps and --reference-steps."


def _compiled_notes(coverage: Coverage, warnings: Sequence[str]) -> list[str]:
    marks = (fmt.ONLY_BOUNDARY, fmt.NO_FUSED_OPERATORS, "outside its own call")
    firsts = (next((warning for warning in warnings if mark in warning), None) for mark in marks)
    notes = [warning for warning in dict.fromkeys(warnings) if "taps" in warning] + [*filter(None, firsts)]
    if coverage.unseen:
        notes.append(
            f"{coverage.unseen:,} calls were not checked, because a compiled dump holds only what its graphs show: "
            f"{', '.join(coverage.unseen_examples)}."
        )
    return notes


def _environment_differences(target: Run, reference: Run) -> list[str]:
    mine, theirs = (
        {"device": header.device, **header.versions, **header.flags} for header in (target.header(), reference.header())
    )
    known = (name for name in mine if "" not in (mine[name], theirs.get(name, "")))
    found = [f"{name} {mine[name]} against {theirs[name]}" for name in known if mine[name] != theirs[name]]
    return [f"The set-ups differ: {'; '.join(found)}."] if found else []
