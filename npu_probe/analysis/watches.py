"""What a comparison makes of watches. Healthy runs write in different pieces, so only stray writes are judged."""

from collections.abc import Sequence

from npu_probe.analysis.result import Culprit
from npu_probe.analysis.single.inspection import culprit_at
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record

WATCH_NOTE = "Of the watched tensors, only undeclared writes were compared."


def set_watches_aside(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """The others, and those of watches."""
    watches = [record for record in records if fmt.WATCH in record.line.flags]
    return [record for record in records if fmt.WATCH not in record.line.flags] if watches else records, watches


def stray_writes(target: Sequence[Record], reference: Sequence[Record]) -> list[Culprit]:
    """Those that the reference does not make too."""
    usual = {_key(record) for record in reference if record.change == fmt.UNDECLARED_WRITE}
    return [
        _culprit(record) for record in target if record.change == fmt.UNDECLARED_WRITE and _key(record) not in usual
    ]


def _key(record: Record) -> tuple[str | None, str, str]:
    return record.line.name, record.module, record.op


def _culprit(record: Record) -> Culprit:
    detail = f"It changed the watched tensor {record.line.name!r}, and its schema does not say that it writes there."
    return culprit_at(record, "undeclared_write", detail)
