"""`compare`: the verdict on two runs."""

import os
from collections.abc import Iterator

from npu_probe.analysis.drift import Drift
from npu_probe.analysis.result import Coverage, Culprit, Result
from npu_probe.analysis.step_comparison import StepResult, compare_step
from npu_probe.errors import DumpError
from npu_probe.storage.reader import Run, load

Dump = str | os.PathLike[str] | Run


def compare(target: Dump, reference: Dump) -> Result:
    """Find where `target` parts from `reference`. One step of one rank is in memory at a time."""
    mine, theirs = load(target), load(reference)
    if mine.header().summary_version != theirs.header().summary_version:
        raise DumpError("The two dumps define their summaries differently. Record both with one release of npu_probe.")
    ranks = _rank_pairs(mine, theirs)
    drifts = {rank: Drift() for rank in ranks}
    result = Result("identical", [], Coverage())
    steps = sorted(set(mine.steps) & set(theirs.steps))
    for step in steps:
        for rank, other in ranks.items():
            if step in mine.steps_of(rank) and step in theirs.steps_of(other):
                records = list(mine.records(step, rank)), list(theirs.records(step, other))
                _add(result, compare_step(*records, (mine.header(rank), theirs.header(other)), drifts[rank]))
                del records
        if result.culprits:
            if step != steps[-1]:
                result.notes.append(f"Steps after {step} were not compared: they inherit its errors.")
            break
    result.culprits = _distinct(result.culprits)
    result.gaps = list(dict.fromkeys([*_gaps(mine, theirs, ranks, result.coverage), *result.gaps]))
    result.notes += _environment_differences(mine, theirs)
    if result.culprits or result.gaps:
        result.verdict = "diverged" if result.culprits else "inconclusive"
    return result


def _rank_pairs(target: Run, reference: Run) -> dict[int, int]:
    if len(target.ranks) == len(reference.ranks) == 1:
        return {target.ranks[0]: reference.ranks[0]}
    return {rank: rank for rank in target.ranks if rank in reference.ranks}


def _add(result: Result, step: StepResult) -> None:
    result.culprits += step.culprits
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
