"""Writes that a call did not declare, as watches and described kernels show them. They need no partner to be judged."""

from collections.abc import Iterator, Sequence

from npu_probe.analysis.calls import is_described
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record


def stray_writes(target: Sequence[Record], reference: Sequence[Record]) -> list[Culprit]:
    """Those that only one of the runs makes."""
    mine, theirs = list(_strays(target)), list(_strays(reference))
    found = []
    for own, others, who in ((mine, theirs, "It"), (theirs, mine, "In the reference, it")):
        usual = {(record.module, record.op, what) for record, what in others}
        found += [
            culprit_at(record, "undeclared_write", f"{who} changed {what}.")
            for record, what in own
            if (record.module, record.op, what) not in usual
        ]
    return found


def _strays(records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
    for record in records:
        if not record.line.flags:
            continue
        if record.change == fmt.UNDECLARED_WRITE:
            yield record, f"the watched tensor {record.line.name!r}, and its schema does not say that it writes there"
        elif is_described(record):
            after = {value.path: value.content.summary for value in record.outputs}
            for value in record.inputs:
                now, before = after.get(fmt.AFTER_LAUNCH + value.path), value.content.summary
                if now is not None and (now.fingerprint or now) != (before.fingerprint or before):
                    yield record, f"its input {value.path!r}, which none of its stages writes"
