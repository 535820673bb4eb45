"""Puts the backward records of modules in the order in which their gradients arose.

Such a record is written when the call's last gradient is known, which can be after its parent's record, or at the very
end of the pass. Values are numbered as they are measured, and that shows the true order.
"""

from dataclasses import replace

from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import in_graph
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.records import Record


def in_causal_order(view: View) -> View:
    backward = [r for r in view.records if r.line.phase == "backward" and r.line.kind == "module"]
    if not backward or view.header.format != FORMAT_NAME or any(map(in_graph, backward)):
        return view
    times: dict[Record, int] = {}
    ends: dict[Record, int] = {}  # of all that happened inside each backward call
    now = -1
    for record in view.records:
        ports = record.outputs or record.inputs
        own = max([value.content.line.id for value in ports]) if ports else -1
        now = own if own > now else now
        is_movable = record.line.phase == "backward" and record.line.kind == "module" and record.parent is not None
        time = times[record] = own if is_movable and ports else now
        outer = record.parent if record.line.phase == "backward" else None
        while outer is not None and ends.get(outer, -1) < time:
            ends[outer] = time
            outer = outer.parent
    places = {record: (time, 0.0) for record, time in times.items()}
    for record in backward:
        places[record] = max(times[record], ends.get(record, -1)), 1 + _height(record)
    return replace(view, records=sorted(view.records, key=places.__getitem__))


def _height(record: Record) -> float:
    """Less for a call that lies deeper, so that of two calls that end together the inner one comes first."""
    depth = 1
    while record.parent is not None:
        record, depth = record.parent, depth + 1
    return 1 / depth
