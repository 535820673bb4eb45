"""What a step makes and does not read again: the writes that outlive it, and the views that it ends with."""

from collections.abc import Iterator, Sequence

from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage.format import DESTINATION, VIEW
from npu_probe.storage.geometry import walk
from npu_probe.storage.records import Content, Record, Value

_Window = tuple[int, list[tuple[int, int]]]


def last_writes(records: Sequence[Record]) -> set[Record]:
    """The operators of a forward pass that write real numbers to memory from before it, which nothing reads later."""
    memories: dict[str, Content] = {}  # by the name of each such write: what the memory held at first
    views: dict[object, Content] = {}
    unread: dict[Content, list[Record]] = {}
    for record in records:
        line = record.line
        for value in record.inputs if unread else ():
            if not value.written and value.content.line.status != VIEW and (name := value.content.producer_name):
                is_glance = line.kind == "op" and all(each.content.base is not None for each in record.outputs)
                if name in memories and not (is_glance and record.outputs):
                    unread.pop(memories[name], None)
        if line.kind != "op" or line.phase != "forward" or line.call is None:
            continue
        for value in record.outputs:
            if value.content.base is not None:
                views[_geometry(value.content)] = value.content
                if (source := value.content.base.producer_name) in memories:
                    memories[record.name] = memories[source]
        for value in record.inputs:
            if value.written and not is_discrete(value.dtype):
                content = views.get(_geometry(value.content)) if value.status == DESTINATION else value.content
                if content is None:  # overwritten whole: only its role tells that it lasts
                    content = next((v.content for v in record.outputs if v.role == "buffer"), None)
                    memory = content
                else:
                    memory = _lasting(content.base or content, record, memories)
                if memory is not None:
                    memories[record.name] = memory
                    unread.setdefault(memory, []).append(record)
    return {record for writes in unread.values() for record in writes}


def _lasting(content: Content, writer: Record, memories: dict[str, Content]) -> Content | None:
    maker = content.producer
    if maker is None or maker.name in memories:
        return memories[maker.name] if maker else content
    return content if maker.line.call is None or maker.line.root != writer.line.root else None


def _geometry(content: Content) -> object:
    line = content.line
    return line.shape, line.stride, line.offset, line.dtype


def last_views(records: Sequence[Record]) -> Iterator[tuple[Record, Value]]:
    """Views outside every recorded module that no call reads. They were never measured, and have only a window."""
    loose = [r for r in records if r.parent is None and r.line.kind == "op" and r.line.phase == "forward"]
    views = [(r, v) for r in loose for v in r.outputs if v.content.line.status == VIEW and not r.recomputed]
    read = {value.content for record in records for value in record.inputs} if views else set()
    return ((record, value) for record, value in views if value.content not in read)


def shows_all(view: Content) -> bool:
    """Whether it shows its base's elements, in their order."""
    return view.base is None or _window(view, view.base) == _window(view.base, view.base)


def selects_otherwise(mine: Content, theirs: Content, record: Record, partner: Record) -> bool:
    a, b = mine.base, theirs.base
    if a is None or b is None or (mine.summary.fingerprint and not (mine.borrowed or theirs.borrowed)):
        return False
    if _window(a, a) == _window(b, b):
        return _window(mine, a) != _window(theirs, b)
    return record.line.arguments != partner.line.arguments


def _window(view: Content, base: Content) -> _Window:
    return view.line.offset - base.line.offset, walk(view.line.shape, view.line.stride)
