"""Views that no recorded call reads. They were never measured, so their windows are compared instead."""

from collections.abc import Iterator, Mapping, Sequence

from npu_probe.analysis.distance import Difference
from npu_probe.analysis.flow import Finding
from npu_probe.analysis.pairing import pair_values
from npu_probe.storage.format import VIEW
from npu_probe.storage.geometry import walk
from npu_probe.storage.records import Content, Record, Value

_Window = tuple[int, list[tuple[int, int]]]


def last_views(records: Sequence[Record]) -> Iterator[tuple[Record, Value]]:
    """Inside a recorded module such a view is simply unused: the module's results are measured."""
    loose = [r for r in records if r.parent is None and r.line.kind == "op" and r.line.phase == "forward"]
    views = [(r, v) for r in loose for v in r.outputs if v.content.line.status == VIEW and not r.recomputed]
    read = {value.content for record in records for value in record.inputs} if views else set()
    return ((record, value) for record, value in views if value.content not in read)


def other_windows(records: Sequence[Record], partners: Mapping[Record, Record]) -> Iterator[Finding]:
    for record, value in last_views(records):
        partner = partners.get(record)
        other = dict(pair_values(record.outputs, partner.outputs))[value] if partner else None
        if partner and other and _selects_otherwise(value.content, other.content, record, partner):
            finding = Finding(record, value, other, Difference(1.0, 1.0), 0.0, cause="view")
            finding.detail = "This view shows other elements than the reference's, or shows them in another order."
            yield finding


def unchecked_views(records: Sequence[Record], partners: Mapping[Record, Record]) -> Iterator[str]:
    for record, value in last_views(records):
        view = value.content
        if record not in partners and view.base and _window(view, view.base) != _window(view.base, view.base):
            yield f"Only one run takes the view {record.name} (step {record.step}), and no recorded call reads it."


def _selects_otherwise(mine: Content, theirs: Content, record: Record, partner: Record) -> bool:
    a, b = mine.base, theirs.base
    if a is None or b is None or (mine.summary.fingerprint and not (mine.borrowed or theirs.borrowed)):
        return False
    if _window(a, a) == _window(b, b):
        return _window(mine, a) != _window(theirs, b)
    return record.line.arguments != partner.line.arguments


def _window(view: Content, base: Content) -> _Window:
    return view.line.offset - base.line.offset, walk(view.line.shape, view.line.stride)
