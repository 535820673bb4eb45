"""Gives two jobs whose ranks are laid out differently one view each, as if each had run in one process."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import msgspec

from npu_probe.analysis.align.view import View, view_of
from npu_probe.analysis.calls import is_root, is_update, place
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.layouts.ranks.assembly import NO_PARTNER, NO_SKETCH, Assembler, Assembly
from npu_probe.layouts.ranks.calls import ODD_RANK, OTHER_RANKS, CallKey, by_call
from npu_probe.layouts.ranks.masters import with_named_masters
from npu_probe.layouts.ranks.mesh import describe, given_data
from npu_probe.layouts.ranks.micro_batches import MicroBatch, micro_batches, one_by_one
from npu_probe.layouts.ranks.scattered import Scattered
from npu_probe.layouts.ranks.steps import is_whole_job, merge_step, without_operators
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content, Record, Value
from npu_probe.summary.model import sketch_distance

_SIDES = ("target", "reference")
_REMEDY = "Record both runs with `npu-probe run --task tensor --level L0`."


def layouts_differ(target: Run, reference: Run) -> bool:
    """Whether two whole jobs divide their work differently, so that rank N cannot be compared with rank N."""
    if not (is_whole_job(target) and is_whole_job(reference)):
        return False
    if len(target.ranks) != len(reference.ranks) or len(target.ranks) == 1:
        return len(target.ranks) != len(reference.ranks)
    rank = target.ranks[-1]
    steps = [run.steps_of(rank)[:1] for run in (target, reference)]
    if not all(steps):
        return False
    mine, theirs = (without_operators(run, step, rank) for run, [step] in zip((target, reference), steps, strict=True))
    a, b = _weights(mine), _weights(theirs)
    if any(a[name] != b[name] for name in a.keys() & b.keys()):
        return True
    if [value.shape for value in given_data(mine)] == [value.shape for value in given_data(theirs)]:
        x, y = _layer_inputs(mine), _layer_inputs(theirs)
        if (is_split := any(x[name] != y[name] for name in x.keys() & y.keys())) or a.keys() == b.keys():
            return is_split
    return merge_step(target, target.steps[0]).stages != merge_step(reference, reference.steps[0]).stages


def _weights(records: list[Record]) -> dict[object, object]:
    """The shape of each parameter as the rank holds it, in each phase."""
    return {(v.name, r.phase): v.shape for r in records for v in r.inputs if v.role == "parameter" and v.name}


def _layer_inputs(records: list[Record]) -> dict[object, object]:
    """The shape that each layer is given first, which sequence parallelism changes."""
    layers = (r for r in records if r.phase == "forward" and r.call == 0 and r.inputs)
    return {r.module: r.inputs[0].shape for r in layers if _numbers(r.module) == [r.module.rpartition(".")[2]]}


def _numbers(path: str) -> list[str]:
    return [name for name in path.split(".") if name.isdigit()]


def merged_views(
    target: Run, step: int, reference: Run, their_step: int, rename: Callable[[str], str], exact: bool
) -> tuple[View, View]:
    """One step of both. `rename` gives the target's path for one of the reference."""
    views = _merged(target, step, _SIDES[0]), _merged(reference, their_step, _SIDES[1])
    are_merged = [len(run.ranks) > 1 for run in (target, reference)]
    views = _by_micro_batch(_without_local_experts(_without_unnamed_updates(views), are_merged))
    assembler = Assembler(needs_bits=exact)
    culprits = _assemble(views[0].records, views[1].records, assembler, rename)
    a, b = (
        _finished(view, assembler.assemblies, exact) if are_merged[side] else view for side, view in enumerate(views)
    )
    return replace(a, culprits=(*a.culprits, *culprits)), b


def _merged(run: Run, step: int, side: str) -> View:
    if len(run.ranks) == 1:
        view = view_of(run, step, run.ranks[0]).keeping(lambda record: record.kind != "op")
        return replace(view, records=with_named_masters(view.records))
    records, stages, gaps = merge_step(run, step)
    header = run.header()
    notes = [f"The {side}'s {len(run.ranks)} ranks were merged, as {describe(stages)}."] if stages else []
    if header.config.get("level") == "L1":
        gaps = [f"The {side} has only operators, and ranks are merged at the edges of modules. {_REMEDY}"]
    elif header.config.get("level") == "mix":
        notes.append("Merged ranks are judged at the edges of modules and updates. Operators were not compared.")
    header = msgspec.structs.replace(header, world_size=1, config=header.config | {"level": "L0"})
    view = View(records, header, str(run.path), notes=tuple(notes), gaps=tuple(gaps), originals=records)
    return replace(view, splits_batch=any(len(stage.grid) > 1 for stage in stages))


def _by_micro_batch(views: tuple[View, View]) -> tuple[View, View]:
    """Where one run gives to several ranks the micro-batches that the other works off one after the other."""
    mine, theirs = (micro_batches(view.records) for view in views)
    is_alike = [each.data.line.shape for each in mine] == [each.data.line.shape for each in theirs]
    if not (mine and is_alike) or _count(views[0].records, "forward") == _count(views[1].records, "forward"):
        return views
    orders = [[each, sorted(each, key=lambda batch: batch.row)] for each in (mine, theirs)]  # in turn, or in blocks
    is_followed = any(view.header.config.get("follow") for view in views)  # a follower takes them in turn

    def apart(pair: tuple[list[MicroBatch], ...]) -> float:
        return sum(sketch_distance(a.data.summary, b.data.summary) or 0.0 for a, b in zip(*pair, strict=True))

    chosen = (mine, theirs) if is_followed else min(itertools.product(*orders), key=apart)
    a, b = (replace(view, records=one_by_one(view.records, order)) for view, order in zip(views, chosen, strict=True))
    note = f"The ranks' parts of the batch were compared as {len(mine)} micro-batches."
    return replace(a, originals=[*a.records, *a.originals]).noting(note), replace(
        b, originals=[*b.records, *b.originals]
    )


def _without_local_experts(views: tuple[View, View], are_merged: list[bool]) -> tuple[View, View]:
    """Experts that each rank numbers from 0 are no replicas. Their list is a fraction of the other run's."""
    lists: list[dict[str, set[str]]] = [defaultdict(set), defaultdict(set)]
    for members, view in zip(lists, views, strict=True):
        for record in view.records:
            names = record.module.split(".")
            for at in [at for at, name in enumerate(names) if name.isdigit()][1:2]:
                members[".".join(names[:at])].add(names[at])
    divided = tuple(
        f"{path}."
        for side in (0, 1)
        for path, own in lists[side].items()
        if are_merged[side] and len(lists[1 - side].get(path, ())) >= 2 * len(own)
    )
    if not divided:
        return views
    gap = f"The ranks divide the modules in {divided[0][:-1]} among them, as in expert parallelism, and those are not "
    gap += "merged. Only the edges around them were compared. Compare the experts between jobs with one layout."
    a, b = (view.keeping(lambda record: not record.module.startswith(divided)) for view in views)
    for record in (*a.records, *b.records):
        record.inputs, record.outputs = (
            [value for value in side if not value.path.startswith(divided)] for side in (record.inputs, record.outputs)
        )
    return replace(a, gaps=(*a.gaps, gap)), b


def _without_unnamed_updates(views: tuple[View, View]) -> tuple[View, View]:
    """An optimizer that works on flat buffers or master copies only numbers them, which pair only with their like."""
    given = [[v.path for r in view.records if is_update(r) for v in r.outputs] for view in views]
    is_numbered = [any(map(str.isdigit, paths)) for paths in given]
    if not any(is_numbered) or (all(is_numbered) and given[0] == given[1]):
        return views
    gap = "The updates were not compared: an optimizer works on tensors that are not the model's own parameters. "
    gap += "To judge the rest, record with `--phases forward,backward`. `npu_probe.monitor` compares such updates."
    a, b = (
        replace(view, records=[r for r in view.records if not is_update(r)], gaps=(*view.gaps, gap)) for view in views
    )
    return a, b


def _assemble(
    mine: list[Record], theirs: list[Record], assembler: Assembler, rename: Callable[[str], str]
) -> list[Culprit]:
    """Replaces each `Scattered` value, which no reader's record has. Returns what is wrong with the ranks' data."""
    others = {key._replace(name=rename(key.name)): record for key, record in by_call(theirs).items()}
    calls = by_call(mine)
    pairs = [(record, other) for key, record in calls.items() if (other := _partner(key, record, others))]
    pairs += [
        (own, record) for key, record in others.items() if key not in calls and (own := _partner(key, record, calls))
    ]
    roots = [pair for pair in pairs if is_root(pair[0]) and pair[0].phase == "forward"]
    same_data, culprits = False, list[Culprit]()
    if _count(mine, "forward") == _count(theirs, "forward"):
        same_data, culprits = _assemble_data(roots, assembler, _count(mine, "backward") > 0)
    if not same_data:  # any call of the same module shows its widths
        pairs += _with_any_call(calls, others, {record for pair in pairs for record in pair})
    for record, other in pairs:
        _align_settings(record, other)
        sides = [(record.inputs, other.inputs), (record.outputs, other.outputs)]
        shapes: dict[str, tuple[int, ...]] = {}  # a parameter may be constant before its update, which shows no layout
        for values, their_values in sides[::-1] if is_update(record) else sides:
            for a, b in _ports(values, their_values, rename):
                if not (same_data or is_update(record) or a.role == "parameter"):  # then the values show no layout
                    a.content, b.content = assembler.alone(a.content, b.content), assembler.alone(b.content, a.content)
                    continue
                _drop_if_lacking(record, a, values)
                _drop_if_lacking(other, b, their_values)
                a.content, b.content = assembler.pair(a.content, b.content, shapes.get(a.path))
                shapes |= {a.path: a.shape} if is_update(record) and a.shape == b.shape else {}
    for record in (*mine, *theirs):
        for value in (*record.inputs, *record.outputs):
            if isinstance(value.content, Scattered):
                value.content = assembler.alone(value.content)
    return culprits


def _partner(key: CallKey, record: Record, others: Mapping[CallKey, Record]) -> Record | None:
    """The other run's call. One that checkpointing repeats must give what the forward call gave."""
    return others.get(key) or (others.get(key._replace(is_recomputed=False)) if record.recomputed else None)


def _assemble_data(
    roots: list[tuple[Record, Record]], assembler: Assembler, trains: bool
) -> tuple[bool, list[Culprit]]:
    """Merges the models' inputs, which show how the batch is split. Returns whether their integers agree.

    Ranks that all train on the same part of the other run's batch are a fault of the sampler.
    """
    same_data, culprits = True, []
    for record, other in roots:
        for a, b in _ports(record.inputs, other.inputs, str):
            if a.role != "activation":
                continue
            merged = assembler.pair(a.content, b.content)
            bits = [content.summary.fingerprint for content in merged]
            if all(bits) and bits[0] != bits[1] and a.dtype == b.dtype and is_discrete(a.dtype):
                same_data = False
                for call, value, content in zip((record, other), (a, b), merged, strict=True):
                    found = assembler.assemblies.get(content)
                    parts = found.whole.parts if found and found.whole else ()
                    if len(parts) > 1 and len({part.summary.fingerprint for _, part in parts}) == 1:
                        detail = f"All ranks are given the same `{value.path}`, which is a part of the other run's."
                        culprits += [replace(culprit_at(call, "input", detail), rank=parts[1][0])] * trains
                        merged = assembler.afresh().alone(a.content), assembler.afresh().alone(b.content)
            a.content, b.content = merged
    if not culprits and (same_data or trains) and (culprits := _lost_samples(roots, assembler)):
        same_data = False
    return same_data, culprits[:1]


def _lost_samples(roots: list[tuple[Record, Record]], assembler: Assembler) -> list[Culprit]:
    """Only tokens are matched one by one. Of other samples both runs need as many, or a mean would hide it."""
    given = [[value for pair in roots for value in given_data([pair[side]])[:1]] for side in (0, 1)]
    kinds = {(value.shape[1:], bool(value.shape) and not is_discrete(value.dtype)) for own in given for value in own}
    if len(kinds) != 1 or not kinds.pop()[1] or not all(given):
        return []
    mine, theirs = (sum(value.shape[0] for value in own) for own in given)
    if mine == theirs:
        return []
    fewer = assembler.assemblies.get(given[mine > theirs][0].content)
    parts = fewer.whole.parts if fewer and fewer.whole else ()
    rank, _ = min(parts, key=lambda part: part[1].size, default=(0, None))
    detail = f"Over all ranks, `{given[0][0].path}` has {mine} samples against {theirs}."
    return [replace(culprit_at(roots[0][0], "input", detail), rank=rank)]


def _with_any_call(
    mine: Mapping[CallKey, Record], theirs: Mapping[CallKey, Record], paired: set[Record]
) -> Iterator[tuple[Record, Record]]:
    for side, (own, others) in enumerate(((mine, theirs), (theirs, mine))):
        firsts = {key[:2]: record for key, record in reversed(list(others.items()))}
        for key, record in own.items():
            if record not in paired and not is_update(record) and (other := firsts.get(key[:2])):
                yield (other, record) if side else (record, other)


def _count(records: list[Record], phase: str) -> int:
    """How many calls of a model there are in this phase."""
    return sum(is_root(record) and record.phase == phase for record in records)


def _ports(mine: list[Value], theirs: list[Value], rename: Callable[[str], str]) -> list[tuple[Value, Value]]:
    """By path, and the rest by their order: a parallel layer may call its arguments otherwise."""
    named = {(rename(v.path) if v.written else v.path, v.role): v for v in theirs} | {
        (v.path, v.role): v for v in theirs
    }
    pairs = {value: named[value.path, value.role] for value in mine if (value.path, value.role) in named}
    taken = {*pairs, *pairs.values()}
    rest: dict[str, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((mine, theirs)):
        for value in values:
            if value not in taken and not value.written and not value.path.endswith(".grad"):
                rest[value.role][side].append(value)
    for own, others in rest.values():
        is_result = all(values and values[0].path in ("output", "output.0") for values in (own, others))
        pairs |= zip(own, others, strict=False) if len(own) == len(others) or is_result else {}
    return list(pairs.items())


def _align_settings(record: Record, other: Record) -> None:
    """Lets a number that only some ranks have otherwise stand for all, and leaves out whole numbers.

    Those, such as a rank's number of heads, differ by design, and would be taken for the cause of a fault.
    """
    for own, theirs in ((record, other.line.arguments), (other, record.line.arguments)):
        if own.line.arguments == theirs and OTHER_RANKS not in theirs:
            continue
        settings = own.line.arguments = {
            name: each
            for name, each in own.line.arguments.items()
            if not (type(each) is int and type(theirs.get(name)) is int and each != theirs[name])
        }
        for name, (each, rank) in settings.pop(OTHER_RANKS, {}).items():
            is_shared = theirs.get(OTHER_RANKS, {}).get(name, ())[:1] == (each,)
            if name in settings and settings[name] == theirs.get(name) and not is_shared:
                settings[name], settings[ODD_RANK] = each, rank
            elif name in settings and each == theirs.get(name):
                settings[ODD_RANK] = own.rank


def _drop_if_lacking(record: Record, value: Value, values: list[Value]) -> None:
    """A gradient that some rank lacks, though all have made the forward call, is missing, as the judge will say."""
    content, forward = value.content, record.forward
    is_lacking = isinstance(content, Scattered) and content.parts.absent and not value.written
    if is_lacking and forward is not None and all(result.status != fmt.SKIPPED for result in forward.outputs):
        values.remove(value)


def _finished(view: View, assemblies: Mapping[Content, Assembly], exact: bool) -> View:
    """The view with the assemblies of its values, and words for those that could not be merged."""
    ports = [(record, value) for record in view.records for value in (*record.inputs, *record.outputs)]
    own = {value.content: assemblies[value.content] for _, value in ports if value.content in assemblies}
    left = [(r, v) for r, v in ports if v.content in own and v.status == fmt.SKIPPED and v.reason]
    notes = [
        f"Values at some edges were not compared, because {reason}."
        + " Their norms were, and the whole edges around them." * (reason == NO_SKETCH)
        for reason in dict.fromkeys(value.reason for _, value in left if value.reason != NO_PARTNER)
    ]
    gaps = [*_unchecked_results(left, exact), *_unreduced_gradients(view, own)]
    return replace(view, assemblies=own, notes=(*view.notes, *notes), gaps=(*view.gaps, *gaps))


def _unchecked_results(left: list[tuple[Record, Value]], exact: bool) -> Iterator[str]:
    """No edge lies around a model's data and results, a parameter's gradient, or an update. None shows others' bits."""
    for record, value in left:
        weights = [v.path for v in record.forward.inputs if v.role == "parameter"] if record.forward else []
        if is_root(record) or value.path in weights or (exact and value.reason == NO_SKETCH):
            remedy = (
                _REMEDY if value.reason == NO_SKETCH else "Compare single ranks with --ranks and --reference-ranks."
            )
            yield f"`{value.path}` of {place(record)} could not be merged: {value.reason}. {remedy}"
            return


def _unreduced_gradients(view: View, assemblies: Mapping[Content, Assembly]) -> Iterator[str]:
    """A `.grad` that is right only as a sum over the ranks has not passed until the step shows it reduced."""
    pending: dict[str, Record] = {}
    for record in view.records:
        for value in record.inputs if is_update(record) else record.outputs:
            if value.path.endswith(".grad") and value.content in assemblies:
                reading = assemblies[value.content].reading
                pending.pop(value.path, None)
                pending |= {value.path: record} if reading.is_partial or reading.is_unreduced else {}
    for path, record in list(pending.items())[:1]:
        yield (
            f"After {place(record)}, each rank has only its own term of `{path}`, and the step does not show them "
            "reduced. Record the optimizer's step too, with `npu-probe run --step-on optimizer`."
        )
