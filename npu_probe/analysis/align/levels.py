"""Brings runs that were recorded at different levels down to what both hold, and gives L1 its updates."""

from dataclasses import replace

from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import is_stage
from npu_probe.storage.format import FORMAT_NAME, MSPROBE, CallLine
from npu_probe.storage.records import Content, Record, Value

_ABSENT_KINDS = {"L0": "op", "L1": "module"}


def at_shared_level(target: View, reference: View) -> tuple[View, View]:
    levels = {view.header.config.get("level") for view in (target, reference)}
    if len(levels) == 1 or {target.header.format, reference.header.format} == {FORMAT_NAME, MSPROBE}:
        return target, reference
    return _without_kind(target, reference), _without_kind(reference, target)


def _without_kind(view: View, other: View) -> View:
    absent = _ABSENT_KINDS.get(other.header.config.get("level", ""))
    narrowed = view.keeping(lambda record: record.kind != absent or is_stage(record))
    return narrowed if narrowed.records else view


def with_updates(view: View) -> View:
    """Adds the record of each optimizer's step that L1 lacks, so that there too the update is what is judged."""
    phases = {record.line.kind for record in view.records if record.line.phase == "optimizer"}
    if phases != {"op"}:
        return view
    records: list[Record] = []
    step: list[Record] = []
    for record in (*view.records, None):
        if record is not None and record.line.phase == "optimizer":
            step.append(record)
        elif step:
            records += _update(step)
            step = []
        records += [record] if record is not None else []
    return replace(view, records=records)


def _update(operators: list[Record]) -> list[Record]:
    """An optimizer reads the gradients in the order in which it writes the parameters."""
    before: dict[str, Content] = {}
    after: dict[str, Content] = {}
    gradients: dict[Content, None] = {}
    for record in operators:
        for value in record.inputs:
            content = value.content
            if value.role == "parameter" and content.line.name and content.base is None:
                before.setdefault(content.line.name, content)
            elif (producer := content.producer) is not None and producer.phase != "optimizer":
                gradients[content] = None
        for value in record.outputs:
            if value.written and value.role == "parameter" and value.name in before:
                after[value.name] = value.content
    if not after:
        return []
    last = operators[-1]
    line = CallLine[int](last.id, "module", "optimizer", "", "Optimizer", root=last.root)
    update = Record(line, f"Optimizer:optimizer@{last.id}", last.step, last.rank, last.origin)
    update.inputs = [Value(name, before[name], "parameter", True) for name in after]
    if [each.line.shape for each in gradients] == [each.line.shape for each in after.values()]:
        update.inputs += [Value(f"{n}.grad", each, "gradient", False) for n, each in zip(after, gradients, strict=True)]
    update.outputs = [Value(name, content, "parameter", True) for name, content in after.items()]
    return [update]
