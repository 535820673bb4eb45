"""Copies of records, which a pass may change while the reader's stay as they are."""

import copy
from collections.abc import Iterable

from npu_probe.storage.records import Record


def copied(records: Iterable[Record]) -> list[Record]:
    """Linked among themselves. A record that is not among them is no longer a parent."""
    copies = {record: copy_of(record) for record in records}
    for record in copies.values():
        while record.parent is not None and record.parent not in copies:
            record.parent = record.parent.parent
        record.parent = record.parent and copies[record.parent]
        record.forward = record.forward and copies.get(record.forward, record.forward)
    return list(copies.values())


def copy_of(record: Record) -> Record:
    """With a line and lists of values of its own."""
    twin = Record(copy.copy(record.line), record.name, record.step, record.rank, record.origin)
    twin.module, twin.parent, twin.forward = record.module, record.parent, record.forward
    twin.inputs, twin.outputs = record.inputs.copy(), record.outputs.copy()
    return twin
