"""`compare`: the verdict on two runs."""

import contextlib
import os
from collections.abc import Callable, Iterator

from npu_probe.analysis.across_ranks import Arising, origins
from npu_probe.analysis.compiled import compiled_notes
from npu_probe.analysis.result import Coverage, Culprit, Result
from npu_probe.analysis.step_comparison import StepResult
from npu_probe.analysis.workers import Ranks, WorkerError, Workers, worker_count
from npu_probe.errors import ConfigError, DumpError
from npu_probe.interop.loading import load
from npu_probe.storage.reader import Run

Dump = str | os.PathLike[str] | Run
Progress = Callable[[int, int], object]


def compare(target: Dump, reference: Dump, *, workers: int | None = None, progress: Progress | None = None) -> Result:
    """Find where `target` parts from `reference`. Each process holds one step of one rank at a time.

    `workers` is the number of processes that share the ranks; by default it follows from the size of the dumps.
    `progress(done, total)` is called as the steps of each rank are finished.
    """
    if workers is not None and (type(workers) is not int or workers < 1):
        raise ConfigError(f"`workers` cannot be {workers!r}. Give a whole number from 1 up, or leave it out.")
    mine, theirs = load(target), load(reference)
    if mine.header().summary_version != theirs.header().summary_version:
        raise DumpError("The two dumps define their summaries differently. Record both with one release of npu_probe.")
    ranks = _rank_pairs(mine, theirs)
    shared = [set(mine.steps_of(rank)) & set(theirs.steps_of(other)) for rank, other in ranks.items()]
    count = worker_count(mine, theirs, len(ranks)) if workers is None else min(workers, len(ranks))
    result = None
    if count > 1:
        # Whatever stopped a worker will either show here with its own message, or not happen at all.
        with contextlib.suppress(WorkerError), contextlib.closing(Workers(mine, theirs, ranks, count)) as pool:
            result = _walk(pool, shared, progress)
    result = result or _walk(Ranks(mine, theirs, ranks), shared, progress)
    result.culprits = _distinct(result.culprits)
    result.gaps = list(dict.fromkeys([*_gaps(mine, theirs, ranks, result.coverage), *result.gaps]))
    result.notes += compiled_notes(result.coverage, [*mine.warnings, *theirs.warnings])
    result.notes += _environment_differences(mine, theirs)
    if result.culprits or result.gaps:
        result.verdict = "diverged" if result.culprits else "inconclusive"
    return result


def _walk(ranks: Ranks | Workers, steps_of_ranks: list[set[int]], progress: Progress | None) -> Result:
    """Up to the first step in which any rank has a culprit."""
    result = Result("identical", [], Coverage())
    steps = sorted(set().union(*steps_of_ranks))
    done, total = 0, sum(map(len, steps_of_ranks))
    for step in steps:
        found: list[tuple[Culprit, Arising]] = []
        for outcome in ranks.compare(step):
            _add(result, outcome)
            found += zip(outcome.culprits, outcome.arisings, strict=True)
            done += 1
            if progress is not None:
                progress(done, total)
        result.culprits, consequences = origins(found)
        if consequences:
            first, others = consequences[0], _some(sorted({culprit.rank for culprit in consequences}))
            result.notes.append(
                f"Later differences on rank {others}, from {first.name} on, are taken for consequences."
            )
        if result.culprits:
            if step != steps[-1]:
                result.notes.append(f"Steps after {step} were not compared: they inherit its errors.")
            break
    return result


def _rank_pairs(target: Run, reference: Run) -> dict[int, int]:
    if len(target.ranks) == len(reference.ranks) == 1:
        return {target.ranks[0]: reference.ranks[0]}
    return {rank: rank for rank in target.ranks if rank in reference.ranks}


def _add(result: Result, step: StepResult) -> None:
    result.coverage.add(step.coverage)
    result.gaps = (result.gaps + step.gaps)[:5]
    result.largest_error = max(result.largest_error, step.largest_error)
    if not step.identical:
        result.verdict = "rounding"


def _distinct(culprits: list[Culprit]) -> list[Culprit]:
    """A fault shows again in each call of its module, in its backward pass and on each rank."""
    first: dict[object, Culprit] = {}
    for culprit in culprits:
        first.setdefault(culprit.module or (culprit.source, culprit.cause), culprit)
    return list(first.values())


def _gaps(target: Run, reference: Run, ranks: dict[int, int], coverage: Coverage) -> Iterator[str]:
    for side, run, paired in (("target", target, ranks.keys()), ("reference", reference, ranks.values())):
        if not run.complete:
            reasons = [warning for warning in run.warnings if "incomplete" in warning] or run.warnings
            yield f"The {side} is not whole. {' '.join(reasons[:1])}"
        if run.header().config.get("task") == "structure":
            yield f"The {side} holds only structure. Record it with task='statistics' to compare values."
        elif not run.steps:
            yield f"The {side} has no records. {' '.join(run.warnings[:1])}"
        if alone := [rank for rank in run.ranks if rank not in paired]:
            yield f"Only the {side} has rank {_some(alone)}."
    for rank, other in ranks.items():
        mine, theirs = set(target.steps_of(rank)), set(reference.steps_of(other))
        for side, alone in (("target", sorted(mine - theirs)), ("reference", sorted(theirs - mine))):
            if alone:
                yield f"Only the {side} has step {_some(alone)}."
    if coverage.uncovered:
        yield f"{coverage.uncovered:,} calls could not be checked, such as {', '.join(coverage.uncovered_examples)}."
    elif coverage.total and not coverage.judged:
        yield "No call could be checked."


def _some(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5} more" if len(numbers) > 5 else "")


def _environment_differences(target: Run, reference: Run) -> list[str]:
    mine, theirs = (
        {"device": header.device, **header.versions, **header.flags} for header in (target.header(), reference.header())
    )
    found = [
        f"{name} {mine[name]} against {theirs[name]}" for name in mine if theirs.get(name, mine[name]) != mine[name]
    ]
    return [f"The set-ups differ: {'; '.join(found)}."] if found else []
