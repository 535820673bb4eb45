"""Counts what a comparison has really checked."""

from collections.abc import Collection, Sequence

from npu_probe.analysis.align.stages import is_covered_by_stages, is_stage
from npu_probe.analysis.op_kinds import base_name
from npu_probe.analysis.plain_values import is_opaque
from npu_probe.analysis.result import Coverage
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record

HOLDS_NO_DATA = (fmt.VIEW, fmt.UNINITIALISED, fmt.DESTINATION)


def count_coverage(records: Sequence[Record], paired: Collection[Record], judged: Collection[Record]) -> Coverage:
    """A call that was not judged is covered if its module was, or if all that it made flows into judged calls."""
    coverage = Coverage(total=len(records), paired=sum(record in paired for record in records))
    reaches_judged: set[Content] = set()
    judged_later: set[tuple[int | None, str, str]] = set()  # root call, phase and kind
    forward = {_call(record) for record in records if record.line.phase == "forward" and not record.recomputed}
    uncovered = []
    for record in reversed(records):
        if record in judged or any(value.content in reaches_judged for value in record.outputs):
            reaches_judged.update([value.content for value in record.inputs])
        if record in judged:
            coverage.judged += 1
            if record.outputs:
                judged_later.add((record.line.root, record.line.phase, record.line.kind))
        elif (
            _inside_judged(record, judged)
            or _only_feeds(record, reaches_judged)
            or _widens_judged(record, judged)
            or is_covered_by_stages(record, judged)
            or (
                record.phase == "optimizer"
                and record.kind == "op"
                and (record.root, "optimizer", "module") in judged_later
            )
            or (
                record.recomputed
                and _call(record) in forward
                and (record.root, "backward", record.kind) in judged_later
            )
        ):
            coverage.covered += 1
        else:
            uncovered.append(record)
    coverage.uncovered_examples = [f"{record.name} (step {record.step})" for record in uncovered[:-4:-1]]
    return coverage


def _call(record: Record) -> tuple[int | None, str, str]:
    return record.line.root, record.module, record.line.op


def _widens_judged(record: Record, judged: Collection[Record]) -> bool:
    """A cast that loses nothing, as autocast gives a gradient at the very end."""
    if base_name(record.op) != "to_copy" or not len(record.inputs) == len(record.outputs) == 1:
        return False
    source = record.inputs[0].content
    checked = source.producer in judged or (source.base is not None and source.base.producer in judged)
    return checked and source.line.dtype in ("float16", "bfloat16") and record.outputs[0].dtype == "float32"


def _inside_judged(record: Record, judged: Collection[Record]) -> bool:
    outer = record.parent
    while outer is not None and not (outer in judged and outer.outputs):
        outer = outer.parent
    return outer is not None


def _only_feeds(record: Record, reaches_judged: set[Content]) -> bool:
    if not record.outputs and (
        record.kind == "value" or is_stage(record) or (record.kind == "module" and is_opaque(record))
    ):
        return False
    if not record.inputs and record.call is not None and record.kind == "op" and "random" not in record.flags:
        return True  # a constant that a module makes for itself counts only through the calls that use it
    return all(v.content in reaches_judged or v.status in HOLDS_NO_DATA or v.device == "meta" for v in record.outputs)
