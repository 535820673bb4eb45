"""Builds the records of one step from its lines: merges equal values, and links and names the calls."""

import functools
import operator
import re
from collections.abc import Iterable, Mapping

from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Line, SourceLine, ValueLine
from npu_probe.storage.geometry import footprint, walk
from npu_probe.storage.records import Content, Record, Value
from npu_probe.storage.tensors import TensorStore
from npu_probe.summary.model import SKETCH_FLOOR, sketch_distance

_UNREAD = (fmt.VIEW, fmt.DEFERRED)
_REPEAT = re.compile("[1-9][0-9]{0,17}")
_EXACT_FIELDS = operator.attrgetter("min", "max", "nan_count", "inf_count", "masked_count")
_Sizes = tuple[int, ...]


def build_records(
    lines: Iterable[Line], step: int, rank: int, store: TensorStore, names: Mapping[int, str] | None = None
) -> list[Record]:
    """Give `names`, by id, if the lines are only a part of the step: a name counts the calls before it."""
    contents: dict[int, Content] = {}
    sources: dict[int | None, SourceLine] = {}
    records: dict[int | None, Record] = {}
    counts: dict[str, int] = {}
    early: dict[int, ValueLine] = {}  # they refer to a value of an earlier step, whose repeated line may follow
    beside: list[ValueLine] = []
    for line in lines:
        if type(line) is ValueLine:
            if line.id in contents or line.id in early:
                continue
            if line.rows_of is not None or line.logits_of is not None:
                beside.append(line)
            elif line.base is line.previous is None:
                contents[line.id] = Content(line, store)
            elif (line.base is None or line.base in contents) and (line.previous is None or line.previous in contents):
                contents[line.id] = _merged(Content(line, store), contents)
            else:
                early[line.id] = line
        elif type(line) is CallLine and line.kind in fmt.RECORD_KINDS:
            name = spell_name(*next_name(line, counts)) if names is None else names[line.id]
            records[line.id] = Record(line, name, step, rank, sources.get(line.source))
        elif type(line) is SourceLine:
            sources[line.id] = line
    for id in sorted(early):
        contents[id] = _merged(Content(early[id], store), contents)
    for line in beside:
        if line.rows_of in contents:
            contents[line.rows_of].rows = Content(line, store)
        elif line.logits_of in contents:
            contents[line.logits_of].logits = Content(line, store)
    for content in contents.values():
        if content.line.producer is not None:
            content.producer = records.get(content.line.producer)
    for record in records.values():
        call = record.line
        for ports, values in ((call.inputs, record.inputs), (call.outputs, record.outputs)):
            for path, id, role, wrote in ports:
                values.append(Value(path, contents.get(id) or _missing(id, store), role, wrote))
        record.parent, record.forward = records.get(call.parent), records.get(call.forward)
    return list(records.values())


def next_name(call: CallLine[int], counts: dict[str, int]) -> tuple[str, int]:
    """The stem of the call's name, and the number of this repeat. `counts` has the next number for each stem."""
    if call.name is not None:
        stem = call.name
    else:
        phase = "recomputed" if "recomputed" in call.flags else call.phase
        stem = f"{call.module}:{call.op}:{phase}" if call.module else f"{call.op}:{phase}"
    repeat = counts.get(stem)
    if repeat is None:  # a given name may end like a repeat that there has been
        other, _, number = stem.rpartition("#")
        repeat = int(other in counts and _REPEAT.fullmatch(number) is not None and int(number) < counts[other])
    while repeat and f"{stem}#{repeat}" in counts:
        repeat += 1
    counts[stem] = repeat + 1
    return stem, repeat


def spell_name(stem: str, repeat: int) -> str:
    return f"{stem}#{repeat}" if repeat else stem


def _missing(id: int, store: TensorStore) -> Content:
    return Content(ValueLine(id, (), "", "", status=fmt.MISSING, reason="its line is not in this step"), store)


def _merged(content: Content, contents: dict[int, Content]) -> Content:
    line = content.line
    if line.base is not None and line.base in contents:
        content.base = contents[line.base]
        if line.summary is None:
            _borrow(content, content.base)
    previous = None if line.previous is None else contents.get(line.previous)
    if previous is None or line.summary is None:
        return content
    if _is_same(previous, content):
        if previous.summary.nan_count is None or previous.borrowed:
            previous.summary, previous.borrowed = content.summary, False
            previous.line.status, previous.line.reason = line.status, line.reason
        previous.line.tensor = previous.line.tensor or line.tensor
        previous.line.name = previous.line.name or line.name
        previous.line.shard = previous.line.shard or line.shard
        return previous
    content.base = None
    if line.producer is None:
        content.replaces = previous
        line.reason = line.reason or "unseen write: the memory changed, and no recorded call wrote to it"
    return content


def _borrow(view: Content, base: Content) -> None:
    mine, theirs = view.line, base.line
    if mine.offset == theirs.offset:
        same_order, same_elements = _overlap(mine.shape, mine.stride, theirs.shape, theirs.stride)
        if same_elements:
            view.summary, view.borrowed = base.summary, not same_order


@functools.lru_cache(4096)
def _overlap(shape: _Sizes, stride: _Sizes, base_shape: _Sizes, base_stride: _Sizes) -> tuple[bool, bool]:
    if len(shape) != len(stride) or len(base_shape) != len(base_stride):
        return False, False
    same_order = walk(shape, stride) == walk(base_shape, base_stride)
    return same_order, same_order or footprint(shape, stride) == footprint(base_shape, base_stride)


def _is_same(previous: Content, content: Content) -> bool:
    before, now = previous.summary, content.summary
    if previous.line.status in _UNREAD and (previous.borrowed or before.nan_count is None):
        return previous.base is content.base  # the first reading of something that nobody had read
    if before.fingerprint is not None and now.fingerprint is not None:
        return before.fingerprint == now.fingerprint
    distance = sketch_distance(before, now)  # the host and the device add up in different orders
    if distance is None:
        return before == now
    return _EXACT_FIELDS(before) == _EXACT_FIELDS(now) and distance <= SKETCH_FLOOR * (now.sketch_norm or 0.0)
