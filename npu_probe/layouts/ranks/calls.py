"""Merges the records of the ranks of one pipeline stage, call by call."""

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from npu_probe.layouts.ranks.mesh import Stage, given_data
from npu_probe.layouts.ranks.scattered import Parts, Use, parts_of, use_of
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value

OTHER_RANKS = "on other ranks"
ODD_RANK = "rank with other settings"  # among a merged call's settings, once the other run has shown which one is


class CallKey(NamedTuple):
    """What is the same in all ranks' records of one call, and in the other run's."""

    name: str  # of the module, or of a saved value
    phase: str
    is_recomputed: bool
    call: int | None
    repeat: int


def by_call(records: Iterable[Record]) -> dict[CallKey, Record]:
    found, repeats = {}, Counter[Hashable]()
    for record in records:
        line = record.line
        key = record.module if line.kind == "module" else record.name, line.phase, record.recomputed, line.call
        found[CallKey(*key, repeats[key])] = record
        repeats[key] += 1
    return found


def merge_stage(stage: Stage, steps: Mapping[int, list[Record]]) -> list[Record]:
    calls = {rank: by_call(steps[rank]) for rank in stage.ranks}
    holders: dict[CallKey, list[Record]] = defaultdict(list)
    for own in calls.values():
        for key, record in own.items():
            holders[key].append(record)
    batch = next((value.shape[0] for value in given_data(steps[stage.ranks[0]]) if value.shape), 0)
    known: dict[Hashable, Parts] = {}
    merged: dict[Record, Record] = {}  # by each rank's own
    for key in _in_order(list(calls.values())):
        records = holders[key]
        record = _renamed(records[0], stage)
        record.inputs = list(_ports(records, [each.inputs for each in records], stage, batch, known))
        record.outputs = list(_ports(records, [each.outputs for each in records], stage, batch, known))
        record.line.arguments = _settings(records)
        record.line.returned = _plain_results(records, len(stage.grid) > 1)
        merged |= dict.fromkeys(records, record)
    records = _without_inner_updates(linked(merged), len(stage.ranks))
    if len(stage.grid) > 1:
        _link_rows(records)
    return records


def _without_inner_updates(records: list[Record], ranks: int) -> list[Record]:
    """ZeRO's optimizer steps each rank's own parameters with another one, and then all ranks have all results."""
    inner, whole = set(), set[str]()
    for record in (record for record in reversed(records) if record.phase == "optimizer"):
        shared = {value.path for value in record.outputs if len(parts_of(value.content).held) == ranks}
        if record.outputs and not shared and whole.issuperset(value.path for value in record.outputs):
            inner.add(record)
        whole = shared
    return [record for record in records if record not in inner]


def _link_rows(records: list[Record]) -> None:
    """Notes for each input that a module's own code has made which values have their rows in the same order."""

    def with_batch(calls: Iterable[Record]) -> list[Parts]:
        values = (value for call in calls for value in (*call.inputs, *call.outputs))
        return [parts_of(value.content) for value in values if use_of(value).has_batch]

    passes: dict[Record, list[Record]] = defaultdict(list)
    for record in records:
        passes[record.forward or record].append(record)
    made = {parts_of(value.content) for record in records for value in record.outputs}
    for call, both in passes.items():
        outer = set(with_batch(passes.get(call.parent, ()))) if call.parent else None
        for parts in (parts_of(value.content) for value in call.inputs if use_of(value).has_batch):
            if outer is not None and parts not in outer and call.phase == "forward":
                parts.may_be_routed = parts not in made
                parts.same_order += [weakref.ref(each) for each in with_batch(both) if each not in outer]


def _in_order(calls: list[dict[CallKey, Record]]) -> list[CallKey]:
    """The first rank's order. A call that it lacks stands before the next call of its own rank."""
    first, seen = calls[0], set(calls[0])
    before: dict[CallKey | None, list[CallKey]] = defaultdict(list)
    for own in calls[1:]:
        waiting: list[CallKey] = []
        for key in (*own, None):
            if key is None or key in first:
                before[key] += waiting
                waiting = []
            elif key not in seen:
                seen.add(key)
                waiting.append(key)
    return [*(each for key in first for each in (*before.get(key, ()), key)), *before[None]]


def _renamed(record: Record, stage: Stage) -> Record:
    line = copy.copy(record.line)
    line.module = stage.rename(record.module)
    name = line.module + record.name.removeprefix(record.module) if record.name.startswith(record.module) else ""
    twin = Record(line, name or record.name, record.step, record.rank, record.origin)
    twin.parent, twin.forward = record.parent, record.forward
    return twin


def linked(merged: Mapping[Record, Record]) -> list[Record]:
    """The merged records, which then refer to each other and no longer to those that they stand for."""
    records = list(dict.fromkeys(merged.values()))
    for record in records:
        record.parent = record.parent and merged.get(record.parent)
        record.forward = record.forward and merged.get(record.forward)
    return records


def _ports(
    records: list[Record], sides: list[list[Value]], stage: Stage, batch: int, known: dict[Hashable, Parts]
) -> Iterator[Value]:
    ports: dict[tuple[str, str], dict[int, Value]] = defaultdict(dict)
    for record, values in zip(records, sides, strict=True):
        for value in values:
            ports[value.path, value.role][record.rank] = value
    call = records[0]
    # An optimizer may give each parameter to some of the ranks. If only a few lack ranks, that is a fault.
    weights = [by_rank for (_, role), by_rank in ports.items() if role == "parameter"]
    is_shared_out = call.phase == "optimizer" and all(len(by_rank) < len(records) for by_rank in weights)
    for (path, role), by_rank in ports.items():
        held, first = {rank: value.content for rank, value in by_rank.items()}, next(iter(by_rank.values()))
        if (key := tuple(held.values())) not in known:
            parts = known[key] = Parts(held, [list(held)] if is_shared_out else stage.grid, batch)
            parts.line.name = parts.line.name and stage.rename(parts.line.name)
        use = _use(call, first)
        is_named = use is Use.ACCUMULATED or (call.phase == "optimizer" and role != "activation" and "." in path)
        yield Value(stage.rename(path) if is_named else path, known[key].used_as(use), role, first.written)


def _use(record: Record, value: Value) -> Use:
    is_outermost = record.parent is None and record.kind == "module" and fmt.STAGE not in record.flags
    if record.phase == "optimizer" or value.role in ("parameter", "buffer"):
        return Use.STATE
    if record.phase == "forward" or record.recomputed:
        return Use.DATA if is_outermost else Use.ACTIVATION
    if value.written and value.path.endswith(".grad"):
        return Use.ACCUMULATED
    given = record.forward.inputs if record.forward is not None else ()
    if any(each.role == "parameter" and each.path == value.path for each in given):
        return Use.SHARE
    return Use.DATA_GRADIENT if is_outermost else Use.GRADIENT


def _settings(records: list[Record]) -> dict[str, object]:
    """The first rank's. Under `OTHER_RANKS`, each real number that another rank has otherwise, with that rank."""
    first, others = records[0].line.arguments, {}
    for record in (record for record in reversed(records) if record.line.arguments != first):
        for name, each in record.line.arguments.items():
            if {type(each), type(first.get(name))} in ({float}, {float, int}) and each != first[name]:
                others[name] = each, record.rank
    return first | {OTHER_RANKS: others} if others else first


def _plain_results(records: list[Record], splits_batch: bool) -> dict[str, object]:
    """Results that are no tensors. Where the ranks' differ they are listed, and so differ from the other run's."""
    results = {}
    for path, first in records[0].line.returned.items():
        found = [record.line.returned.get(path) for record in records]
        if splits_batch and all(type(each) is float for each in found):  # such as a loss
            results[path] = sum(each or 0.0 for each in found) / len(found)
        else:
            results[path] = first if all(each == first for each in found) else found
    return results
