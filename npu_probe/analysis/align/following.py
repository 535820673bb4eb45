"""Takes a following run's marks out of its records, and keeps what they say in the view."""

from dataclasses import replace

from npu_probe.analysis.align.view import Marks, View
from npu_probe.storage import format as fmt


def without_marks(view: View) -> View:
    if not view.header.config.get("follow"):
        return view
    marks = [record for record in view.records if fmt.FOLLOWING in record.line.flags]
    leader = next((str(mark.arguments.get("leader")) for mark in marks if mark.op == fmt.FOLLOWS), "")
    drew = frozenset(mark.parent.name if mark.parent else mark.root for mark in marks if mark.op == fmt.DREW)
    lists = [mark.arguments for mark in marks if mark.op == fmt.TOOK]
    took = {(each["module"], each["call"]): each for each in lists if each}
    others = [record for record in view.records if fmt.FOLLOWING not in record.line.flags]
    return replace(view, records=others, marks=Marks(leader, drew, took if lists else None))
