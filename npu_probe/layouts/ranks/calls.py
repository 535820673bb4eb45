"""Merges the ranks' records of one step into those of one process. Their values stay `Scattered`."""

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from npu_probe.layouts.ranks.mesh import Stage, given_data, infer_stages
from npu_probe.layouts.ranks.scattered import Parts, Scattered, Use
from npu_probe.storage import format as fmt
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value

_IDS_OF_A_PASS = 2**40


class CallKey(NamedTuple):
    """What is the same in all ranks' records of one call, and in the other run's."""

    name: str  # of the module, or of a saved value
    phase: str
    is_recomputed: bool
    call: int | None
    repeat: int


class MergedStep(NamedTuple):
    records: list[Record]
    stages: list[Stage]
    gaps: list[str]


def is_whole_job(run: Run) -> bool:
    """Whether the dump is a capture with one folder for each rank of its job, and no other."""
    header = run.header()
    is_capture = header.format == fmt.FORMAT_NAME and not header.config.get("monitor")
    return is_capture and run.ranks == list(range(header.world_size))


def without_operators(run: Run, step: int, rank: int) -> list[Record]:
    return [record for record in run.records(step, rank) if record.line.kind != "op"]


def merge_step(run: Run, step: int) -> MergedStep:
    """Reads the ranks one after the other, and keeps only the records of their modules. It reads no tensor."""
    steps = {rank: without_operators(run, step, rank) for rank in run.ranks}
    marks = [record for records in steps.values() for record in records if _is_mark(record)]
    gaps = [f"Rank {rank} of {run.path} has no module calls in step {step}." for rank in steps if not steps[rank]]
    steps = {rank: [r for r in records if not _is_mark(r)] for rank, records in steps.items() if records}
    if not steps:
        return MergedStep([], [], [])
    stages = infer_stages(steps)
    merged = [_merge_stage(stage, steps) for stage in stages]
    records = merged[0] if len(merged) == 1 else _chain(merged, gaps)
    return MergedStep([*records, *marks], stages, gaps[:1])


def by_call(records: Iterable[Record]) -> dict[CallKey, Record]:
    found, repeats = {}, Counter[Hashable]()
    for record in records:
        line = record.line
        key = record.module if line.kind == "module" else record.name, line.phase, record.recomputed, line.call
        found[CallKey(*key, repeats[key])] = record
        repeats[key] += 1
    return found


def _is_mark(record: Record) -> bool:
    return fmt.WATCH in record.line.flags or fmt.FOLLOWING in record.line.flags


# The ranks of one stage


def _merge_stage(stage: Stage, steps: Mapping[int, list[Record]]) -> list[Record]:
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
        record.line.returned = _plain_results(records, len(stage.grid) > 1)
        merged |= dict.fromkeys(records, record)
    records = _without_inner_updates(_linked(merged), len(stage.ranks))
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
        return [parts_of(value.content) for value in values if _use_of(value).has_batch]

    passes: dict[Record, list[Record]] = defaultdict(list)
    for record in records:
        passes[record.forward or record].append(record)
    made = {parts_of(value.content) for record in records for value in record.outputs}
    for call, both in passes.items():
        outer = set(with_batch(passes.get(call.parent, ()))) if call.parent else None
        for parts in (parts_of(value.content) for value in call.inputs if _use_of(value).has_batch):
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


def _linked(merged: Mapping[Record, Record]) -> list[Record]:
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


# The stages of a pipeline


def _chain(stages: list[list[Record]], gaps: list[str]) -> list[Record]:
    """The records as one process would have written them: each micro-batch forward through all stages, then back."""
    places: dict[Record, tuple[int, bool, int, bool, int]] = {}
    same: dict[CallKey, list[Record]] = defaultdict(list)
    for number, records in enumerate(stages):
        updates = 0
        for key, record in by_call(records).items():
            is_update, is_back = record.phase == "optimizer", record.phase == "backward" or record.recomputed
            root = 0 if is_update else record.root or 0
            places[record] = updates, is_update, root, is_back, -number if is_back else number
            updates += is_update
            same[key].append(record)
    _renumber_values(places)
    parents = {record.parent for record in places}
    stand_ins: dict[Record, Record] = {}
    for records in same.values():
        is_around = records[0].phase == "optimizer" or any(r in parents or r.parent is None for r in records)
        # A module that each stage has for itself, such as a rotary embedding, shows in the layers that it feeds.
        kept = _across_stages(records, gaps) if is_around and len(records) > 1 else records[0]
        stand_ins |= dict.fromkeys(records, kept)
    kept_ones = set(_linked(stand_ins))
    return sorted((record for record in places if record in kept_ones), key=places.__getitem__)


def _renumber_values(places: Mapping[Record, tuple[int, bool, int, bool, int]]) -> None:
    """The ids of values tell in which order they arose, so those of each stage's pass go on from the last one's."""
    passes = {place: number for number, place in enumerate(sorted(set(places.values())))}
    seen: set[Parts] = set()
    for record in sorted(places, key=places.__getitem__):
        for value in (*record.inputs, *record.outputs):
            if (parts := parts_of(value.content)) not in seen:
                seen.add(parts)
                parts.line.id += passes[places[record]] * _IDS_OF_A_PASS


def _across_stages(records: list[Record], gaps: list[str]) -> Record:
    """One call of a module that spans stages: it is given what the first is given, and gives what the last gives."""
    first, *_, last = records[::-1] if records[0].phase == "backward" else records
    is_update = last.phase == "optimizer"
    inputs = [v for r in records for v in r.inputs if r is first or is_update or v.role in ("parameter", "buffer")]
    outputs = [v for r in records for v in r.outputs if r is last or v.written or _use_of(v) is Use.SHARE]
    last.inputs, last.outputs = _once_each(inputs, gaps), _once_each(outputs, gaps)
    return last


def _once_each(values: Sequence[Value], gaps: list[str]) -> list[Value]:
    """Without those whose name several stages use, unless they are buffers, which each may have a copy of."""
    counts = Counter(value.path for value in values if value.role in ("parameter", "gradient"))
    for path in [path for path, count in counts.items() if count > 1][:1]:
        what = "parameters that are not the model's own" if path[0].isdigit() and "." not in path else f"`{path}`"
        gaps.append(f"Several pipeline stages have {what}, which could not be told apart and were not compared.")
    return list({(v.path, v.role): v for v in values if counts[v.path] < 2}.values())


def _use_of(value: Value) -> Use:
    assert isinstance(value.content, Scattered)
    return value.content.use


def parts_of(content: Content) -> Parts:
    assert isinstance(content, Scattered)
    return content.parts
