"""The options of a capture that saves just the tensors which would settle a close call."""

import glob
from collections.abc import Mapping
from typing import Any

from npu_probe.analysis.plan import Plan
from npu_probe.storage.reader import Run

Unsettled = Mapping[tuple[int, int], list[str]]  # names of the target's records, by step and rank
MOST_STEPS = 3


def recapture_options(
    plan: Plan, unsettled: Unsettled, paired: Mapping[str, str | list[str]]
) -> dict[str, dict[str, Any]]:
    """For each side. Empty if nothing is open. `paired` has the reference's names for the target's modules."""
    patterns: set[str] = set()
    their_patterns: set[str] = set()
    for (step, rank), names in unsettled.items():
        wanted = set(names)
        for record in plan.target.records(step, rank):
            if record.name in wanted:
                # A module's pattern takes all that is inside it, which for the root would be everything.
                patterns.add(record.module or record.op)
                paths = plan.map.reference_paths(record.module) if plan.map and record.module else []
                inferred = paired.get(record.module, [])
                paths = paths or ([inferred] if isinstance(inferred, str) else inferred)
                their_patterns.update(paths or [record.module or record.op])
    if not patterns or plan.choice.merges:  # a value is merged from the tensors of all ranks, or of none
        return {}
    theirs = [(plan.choice.steps[rank][step], plan.choice.ranks[rank]) for step, rank in unsettled]
    return {
        "target": _options(plan.target, patterns, list(unsettled)),
        "reference": _options(plan.reference, their_patterns, theirs),
    }


def recapture_note(options: dict[str, dict[str, Any]]) -> str:
    mine, theirs = (", ".join(f"{name}={value!r}" for name, value in side.items()) for side in options.values())
    how = f"both runs again with {mine}" if mine == theirs else f"the target with {mine}, the reference with {theirs}"
    return f"Statistics leave a close call. To settle it from the tensors, capture {how}"


def _options(run: Run, patterns: set[str], places: list[tuple[int, int]]) -> dict[str, Any]:
    """Earlier steps stay in, because the comparison learns from them how far rounding has moved the weights."""
    options: dict[str, Any] = {"tensors": sorted(map(glob.escape, patterns))}
    last = max(step for step, _ in places)
    if last < run.steps[-1]:
        steps = [step for step in run.steps if step <= last]
        options["steps"] = f"{steps[0]}-{last}" if 1 < len(steps) == last - steps[0] + 1 else steps
    if len(run.ranks) > 1:
        options["ranks"] = sorted({rank for _, rank in places})
    return options
