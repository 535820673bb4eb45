"""Lays the parts of a batch out as calls one after the other, as in a process that accumulates their gradients."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_probe.layouts.copies import copied
from npu_probe.layouts.ranks.scattered import Parts, Scattered, Use
from npu_probe.storage.records import Content, Record, Value
from npu_probe.storage.step import next_name, spell_name

_IDS_OF_A_CALL = 2**52


class MicroBatch(NamedTuple):
    """One call of the model on the ranks that share one part of the batch."""

    root: int | None
    row: int
    data: Content  # its first input, on the first of them


def micro_batches(records: Sequence[Record]) -> list[MicroBatch]:
    """Those of merged records, or of one process. Each rank's first comes before any second."""
    found = []
    for record in records:
        is_model = record.parent is None and record.kind == "module" and record.phase == "forward"
        if is_model and (value := next((v for v in record.inputs if v.role == "activation"), None)):
            content = value.content
            if isinstance(content, Scattered) and content.parts.obstacle:
                return []
            rows = [row[0].content for row in content.parts.grid] if isinstance(content, Scattered) else [content]
            found += [MicroBatch(record.root, row, data) for row, data in enumerate(rows)]
    return found


def one_by_one(records: list[Record], order: Sequence[MicroBatch]) -> list[Record]:
    """With a call of the model for each micro-batch. Only the last shows `.grad`, which is then complete."""
    roots = {each.root for each in order}
    passes = [r for r in records if r.phase != "optimizer" and r.root in roots and all(map(_is_scattered, r.inputs))]
    if not any(each.row for each in order) or any(a is not b for a, b in zip(passes, records, strict=False)):
        return records
    by_root = {root: [record for record in passes if record.root == root] for root in roots}
    last_root = passes[-1].root
    numbers, names, laid_out = Counter[tuple[str, bool]](), dict[str, int](), list[Record]()
    for position, (root, row, _) in enumerate(order):
        rows: dict[Parts, Parts] = {}
        for record in copied(by_root[root]):
            is_last = position == len(order) - 1 and root == last_root
            record.inputs = list(_of_row(record.inputs, row, position, rows, is_last))
            record.outputs = list(_of_row(record.outputs, row, position, rows, is_last))
            own = (v.content for v in (*record.inputs, *record.outputs) if isinstance(v.content, Scattered))
            record.rank = next((min(each.parts.held) for each in own if each.use.has_batch), record.rank)
            if record.forward is not None:
                record.line.call = record.forward.line.call
            elif record.line.call is not None:
                record.line.call = numbers[record.module, record.recomputed]
                numbers[record.module, record.recomputed] += 1
            record.line.root, record.name = position, spell_name(*next_name(record.line, names))
            laid_out.append(record)
    return [*laid_out, *records[len(passes) :]]


def _is_scattered(value: Value) -> bool:
    return isinstance(value.content, Scattered)


def _of_row(values: list[Value], row: int, position: int, rows: dict[Parts, Parts], is_last: bool) -> Iterator[Value]:
    for value in values:
        content = value.content
        assert isinstance(content, Scattered)
        if content.use is Use.STATE or (content.use is Use.ACCUMULATED and is_last):
            yield Value(value.path, content, value.role, value.written)
        elif content.use is not Use.ACCUMULATED and (own := rows.get(content.parts) or content.parts.of_row(row)):
            rows[content.parts], own.line.id = own, content.parts.line.id + position * _IDS_OF_A_CALL
            yield Value(value.path, own.used_as(content.use), value.role, value.written)
