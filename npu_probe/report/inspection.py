"""The results of `nan` and `ranks`, in a few lines of text."""

from npu_probe.analysis.single.inspection import Inspection
from npu_probe.analysis.verdict import where_text
from npu_probe.numerics.nonfinite import UNMEASURED_INPUT, report_lines

PATH_ENDS = 3
_MOST_OTHERS = 3


def format_inspection(result: Inspection, all_clear: str) -> str:
    """`all_clear` says what a pass means."""
    if result.culprits:
        first, *others = result.culprits
        when = f"{first.phase}, step {first.step}, rank {first.rank}"
        lead = f"{result.verdict.upper()}: it {'first shows' if first.cause == UNMEASURED_INPUT else 'begins'}"
        lines = report_lines(first.module, first.op, when, first.source, first.code, first.detail, lead)
        lines += [f"  where     {where_text(first)}"] if first.where else []
        lines += [f"  also      rank {other.rank}, {other.name}: {other.detail}" for other in others[:_MOST_OTHERS]]
        if len(others) > _MOST_OTHERS:
            lines.append(f"  also      {len(others) - _MOST_OTHERS} more; --json lists them all")
    elif not result.passed:
        lines = ["INCONCLUSIVE: nothing was found, but not everything could be checked"]
    else:
        lines = [f"CLEAN: {all_clear} ({result.checked:,} checked)"]
    path = result.path
    if len(path) > 2 * PATH_ENDS + 1:
        path = [*path[:PATH_ENDS], f"... {len(path) - 2 * PATH_ENDS:,} more ...", *path[-PATH_ENDS:]]
    lines += [f"  {'      ->' if index else 'path    '}  {name}" for index, name in enumerate(path)]
    lines += [f"  gap       {gap}" for gap in result.gaps]
    return "\n".join(lines + [f"  note      {note}" for note in result.notes])
