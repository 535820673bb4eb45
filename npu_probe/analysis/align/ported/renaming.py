"""Gives the reference's calls the names of their partners, and leaves out the operators that have none."""

from collections.abc import Iterator, Sequence

from npu_probe.analysis.align.ported.modules import Partners, Trees
from npu_probe.analysis.align.ported.twins import Twins
from npu_probe.analysis.calls import is_view
from npu_probe.layouts.copies import copied
from npu_probe.layouts.ports.weights import Link
from npu_probe.storage.records import Content, Record


def renamed(twins: Twins, trees: Trees, links: Sequence[Link], partners: Partners) -> list[list[Record]]:
    """Both sides' records, ready to be paired by their names."""
    sides, uncut = twins.records, {link.of(0): link.of(1) for link in links if link.cut is None}
    has_same_parameters = [uncut.get(weight) for weight in trees[0].weights] == trees[1].weights
    plain = _with_same_code(twins, trees, partners, sides)
    is_plain = has_same_parameters and all(
        len(each) == len(tree.calls) for each, tree in zip(plain, trees, strict=True)
    )
    kept = [list(_kept(records, paths, is_plain)) for records, paths in zip(sides, plain, strict=True)]
    names = {theirs: mine for mine, theirs in partners.pairs.items() if theirs in plain[1]}
    placed = {record for record in sides[1] if (record.call or 0) < 0}  # made for a fused module, and named then
    for calls in twins.pairs:
        mine, theirs = calls.records
        for record in (theirs, *twins.backward.of[theirs]):
            record.module = mine.module
            placed.add(record)
        for record in (theirs, *twins.backward.of[theirs], *twins.backward.of[mine]) if calls in twins.parts else ():
            record.line.call = mine.call
    for record in kept[1]:
        if record not in placed and (record.call is not None or record.module):
            is_taken = record.module in trees[0].calls
            record.module = names.get(record.module, f"{record.module} (reference)" if is_taken else record.module)
    return [copied(records) for records in kept]


def _with_same_code(twins: Twins, trees: Trees, partners: Partners, sides: Sequence[list[Record]]) -> list[set[str]]:
    """On each side, the modules whose own code does the same with the same values, so that its operators can pair."""
    changed = {calls.records[0].module for calls in twins.pairs if not twins.changed.isdisjoint(calls.records)}
    operators: list[dict[str, list[object]]] = [{}, {}]
    for found, records in zip(operators, sides, strict=True):
        for record in records:
            if record.line.kind == "op" and record.line.phase == "forward" and record.line.call is not None:
                found.setdefault(record.module, []).append((record.line.op, [value.shape for value in record.inputs]))
    plain, paired = {}, {calls.records[0].module for calls in twins.pairs}
    for mine, theirs in partners.pairs.items():
        children = trees[0].children[mine]
        has_same_children = {partners.pairs.get(child) for child in children} == {*trees[1].children[theirs]}
        is_same_class = trees[0].calls[mine][0].op == trees[1].calls[theirs][0].op
        is_alike = is_same_class or operators[0].get(mine) == operators[1].get(theirs)
        if mine in paired and has_same_children and is_alike and changed.isdisjoint([mine, *children]):
            plain[mine] = theirs
    return [set(plain), set(plain.values())]


def _kept(records: Sequence[Record], plain: set[str], is_plain: bool) -> Iterator[Record]:
    """Of the code outside the modules, a loss stays. What works on parameters or gradients is judged by the update."""
    of_parameters: set[Content] = set()
    of_gradients: set[Content] = set()
    for record in records:
        line = record.line
        if is_plain or not (line.kind == "op" or record.recomputed):
            yield record
        elif line.call is not None and line.phase != "optimizer":
            yield from [record] * (record.module in plain)
        elif line.phase != "forward" or any(v.role == "gradient" or v.content in of_gradients for v in record.inputs):
            of_gradients.update(value.content for value in record.outputs)
        elif record.inputs and all(v.role == "parameter" or v.content in of_parameters for v in record.inputs):
            of_parameters.update(value.content for value in record.outputs)
        elif not _only_reshapes(record):
            yield record


def _only_reshapes(record: Record) -> bool:
    """One run flattens its tokens and the other its logits, and those calls are not each other's."""
    result = record.outputs[0].content if is_view(record) else None
    return result is not None and result.base is not None and result.base.size == result.size and not result.borrowed
