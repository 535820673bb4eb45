"""Runs that recorded different things are compared at what both have."""

from collections.abc import Callable

from npu_probe.analysis.align.stages import is_stage
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record


def shared_kinds(records: list[Record], other: Header) -> list[Record]:
    absent = {"L0": "op", "L1": "module"}.get(other.config.get("level", ""))
    return narrowed(records, lambda record: record.kind != absent or is_stage(record)) or records


def narrowed(records: list[Record], is_wanted: Callable[[Record], bool]) -> list[Record]:
    """As if the others had never been recorded: they are no longer parents or producers."""
    kept = list(filter(is_wanted, records))
    dropped = set(records).difference(kept)
    for record in kept if dropped else ():
        while record.parent is not None and record.parent in dropped:
            record.parent = record.parent.parent
        for values, maker in ((record.inputs, None), (record.outputs if record.kind == "module" else [], record)):
            for value in values:
                if value.content.producer in dropped:
                    value.content.producer = maker
    return kept
