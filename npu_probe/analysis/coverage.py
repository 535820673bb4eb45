"""Counts what a comparison has really checked."""

from collections.abc import Collection, Sequence

from npu_probe.analysis.result import Coverage
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record

HOLDS_NO_DATA = (fmt.VIEW, fmt.UNINITIALISED, fmt.DESTINATION)


def count_coverage(records: Sequence[Record], paired: Collection[Record], judged: Collection[Record]) -> Coverage:
    """A call that was not judged is covered if its module was, or if all that it made flows into judged calls."""
    coverage = Coverage(total=len(records), paired=sum(record in paired for record in records))
    reaches_judged: set[Content] = set()
    uncovered = []
    for record in reversed(records):
        results = [value.content for value in record.outputs]
        if record in judged or any(result in reaches_judged for result in results):
            reaches_judged.update(value.content for value in record.inputs)
        if record in judged:
            coverage.judged += 1
        elif record.recomputed or _inside_judged(record, judged) or _only_feeds(record, reaches_judged):
            coverage.covered += 1
        else:
            uncovered.append(record)
    coverage.uncovered_examples = [f"{record.name} (step {record.step})" for record in uncovered[:-4:-1]]
    return coverage


def _inside_judged(record: Record, judged: Collection[Record]) -> bool:
    outer = record.parent
    while outer is not None and not (outer in judged and outer.outputs):
        outer = outer.parent
    return outer is not None


def _only_feeds(record: Record, reaches_judged: set[Content]) -> bool:
    if not record.inputs and record.call is not None and record.kind == "op" and "random" not in record.flags:
        return True  # a constant that a module makes for itself counts only through the calls that use it
    return all(v.content in reaches_judged or v.status in HOLDS_NO_DATA or v.device == "meta" for v in record.outputs)
