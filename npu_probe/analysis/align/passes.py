"""The alignment passes, in their order. Each takes two views and gives two, and says in a note what it inferred."""

from collections.abc import Callable

from npu_probe.analysis.align.following import without_marks
from npu_probe.analysis.align.levels import at_shared_level, with_updates
from npu_probe.analysis.align.order import in_causal_order
from npu_probe.analysis.align.other_tools import across_tools
from npu_probe.analysis.align.stages import without_boundaries, without_watches
from npu_probe.analysis.align.tokens import by_token
from npu_probe.analysis.align.view import View

Pass = Callable[[View, View], tuple[View, View]]


def _on_each(change: Callable[[View], View]) -> Pass:
    return lambda target, reference: (change(target), change(reference))


_PASSES: tuple[Pass, ...] = (
    _on_each(without_marks),
    _on_each(without_watches),
    _on_each(without_boundaries),
    across_tools,
    at_shared_level,
    _on_each(with_updates),
    _on_each(in_causal_order),
    by_token,
)


def align_runs(target: View, reference: View) -> tuple[View, View]:
    for each in _PASSES:
        target, reference = each(target, reference)
    return target, reference
