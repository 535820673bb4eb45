"""Lets one step stand against many, where two runs spread the same tokens differently over their steps."""

from npu_probe.analysis.align.tokens import has_rows, tokens_of
from npu_probe.analysis.align.view import view_of
from npu_probe.layouts.tokens.matched import MatchedTokens
from npu_probe.layouts.tokens.steps import JoinedSteps, stretches
from npu_probe.storage.reader import Run


def with_joined_steps(target: Run, reference: Run) -> tuple[Run, Run]:
    """Each with one step for each update of its optimizer, numbered as the target's first step of them."""
    runs = target, reference
    if not all(has_rows(run.header()) for run in runs):
        return runs
    steps = [run.steps_of(run.ranks[0]) for run in runs]
    if not all(steps) or max(map(len, steps)) == 1 or not _need_joining(runs, steps):
        return runs
    groups = [{rank: [steps for steps, _ in stretches(run, rank)] for rank in run.ranks} for run in runs]
    firsts = [steps[0] for steps in groups[0][target.ranks[0]]]
    if any(len(own) != len(firsts) for side in groups for own in side.values()):
        return runs
    mine, theirs = (
        {rank: JoinedSteps(run.process(rank), dict(zip(firsts, own, strict=True))) for rank, own in side.items()}
        for run, side in zip(runs, groups, strict=True)
    )
    return target.with_processes(mine), reference.with_processes(theirs)


def _need_joining(runs: tuple[Run, Run], steps: list[list[int]]) -> bool:
    """Steps that are as many need it only if the second goes on with sequences of the first."""

    def matched(number: int) -> MatchedTokens | None:
        return tokens_of(*(view_of(run, own[number], run.ranks[0]) for run, own in zip(runs, steps, strict=True)))

    if (first := matched(0)) is None or not first.differ_in_layout():
        return False
    second = matched(1) if len(steps[0]) == len(steps[1]) else None
    return second is None or any(layout.lost for layout in second.shared.layouts)
