"""Chains the merged records of a pipeline's stages into those of one model."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from npu_probe.layouts.ranks.calls import CallKey, by_call, linked
from npu_probe.layouts.ranks.scattered import Parts, Use, parts_of, use_of
from npu_probe.storage.records import Record, Value

_IDS_OF_A_PASS = 2**40


def chain(stages: list[list[Record]], gaps: list[str]) -> list[Record]:
    """The records as one process would have written them: each micro-batch forward through all stages, then back."""
    places: dict[Record, tuple[int, ...]] = {}
    same: dict[CallKey, list[Record]] = defaultdict(list)
    for number, records in enumerate(stages):
        updates = 0
        for key, record in by_call(records).items():
            is_update, is_back = record.phase == "optimizer", record.phase == "backward" or record.recomputed
            root = 0 if is_update else record.root or 0
            places[record] = record.step, updates, is_update, root, is_back, -number if is_back else number
            updates += is_update
            same[key].append(record)
    _renumber_values(places)
    _untie(stages)
    parents = {record.parent for record in places}
    stand_ins: dict[Record, Record] = {}
    for records in same.values():
        is_around = records[0].phase == "optimizer" or any(r in parents or r.parent is None for r in records)
        # A module that each stage has for itself, such as a rotary embedding, shows in the layers that it feeds.
        kept = _across_stages(records, gaps) if is_around and len(records) > 1 else records[0]
        stand_ins |= dict.fromkeys(records, kept)
    kept_ones = set(linked(stand_ins))
    return sorted((record for record in places if record in kept_ones), key=places.__getitem__)


def _untie(stages: list[list[Record]]) -> None:
    """Where two stages hold copies of a tied weight, each `.grad` is only a term, and one update stands for both.

    The copy's update stays if its bits are not those of the first.
    """
    firsts: dict[Hashable, tuple[int, str]] = {}
    copies: dict[str, str] = {}
    for number, records in enumerate(stages):
        for value in (v for r in records if r.phase == "forward" for v in r.inputs if v.role == "parameter"):
            summary, name = parts_of(value.content).first.summary, value.name
            if name and summary.min != summary.max:
                stage, first = firsts.setdefault(_bits(value), (number, name))
                copies |= {name: first} if stage != number and name != first else {}
    records = [record for each in stages for record in each] if copies else []
    terms = {f"{name}.grad" for name in (*copies, *copies.values())}
    after = {v.path: _bits(v) for record in records if record.phase == "optimizer" for v in record.outputs}
    same = {name for name, first in copies.items() if after.get(name) == after.get(first)}
    for record in records:
        if record.phase == "backward":
            record.outputs = [value for value in record.outputs if value.path not in terms]
        elif record.phase == "optimizer":
            record.inputs, record.outputs = (
                [value for value in side if value.path.removesuffix(".grad") not in same]
                for side in (record.inputs, record.outputs)
            )


def _bits(value: Value) -> Hashable:
    return tuple(content.summary.fingerprint or content for content in parts_of(value.content).held.values())


def _renumber_values(places: Mapping[Record, tuple[int, ...]]) -> None:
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
    outputs = [v for r in records for v in r.outputs if r is last or v.written or use_of(v) is Use.SHARE]
    last.inputs, last.outputs = _once_each(inputs, gaps), _once_each(outputs, gaps)
    return last


def _once_each(values: Sequence[Value], gaps: list[str]) -> list[Value]:
    """Without those whose name several stages use, unless they are buffers, which each may have a copy of."""
    counts = Counter(value.path for value in values if value.role in ("parameter", "gradient"))
    for path in [path for path, count in counts.items() if count > 1][:1]:
        what = "parameters that are not the model's own" if path.isdigit() else f"`{path}`"
        gaps.append(f"Several pipeline stages have {what}, which could not be told apart and were not compared.")
    return list({(v.path, v.role): v for v in values if counts[v.path] < 2}.values())
