"""What a comparison has really checked, as it follows from the outcomes: each call's own, and the counts of all."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu_probe.analysis import calls
from npu_probe.analysis.judge.last_uses import last_views, last_writes, shows_all
from npu_probe.analysis.judge.outcomes import EQUAL, UNMEASURED, Judgement, Kind, Outcome
from npu_probe.analysis.measure.measured import Measured
from npu_probe.analysis.pair.records import Pair
from npu_probe.analysis.result import Coverage
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.numerics.operators import allocates, base_name, scales_loss
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record

_SEVERITY = {Kind.EQUAL: 0, Kind.WITHIN: 1, Kind.UNCHECKED: 2, Kind.OVER: 3}
_UNREAD = (*calls.HOLDS_NO_DATA, fmt.DEFERRED)
NO_DATA = Outcome(Kind.UNCHECKED, "it gives nothing to compare")


class Counted(NamedTuple):
    """The coverage of one step."""

    coverage: Coverage
    examples: list[tuple[int, Record]]  # the first calls that stand in the way of a pass, each with its side
    uncovered: set[Record]  # all those, and the ones that a compiled dump cannot hold


def call_outcome(pair: Pair, judgement: Judgement) -> Outcome:
    """The worst outcome among a call's results; of equally bad ones, that which is closest to its limit."""
    record, worst = pair.target, judgement.plain.get(pair.target)
    is_operator = record.line.kind == "op"
    for value, other in pair.outputs:
        outcome = judgement.outcome(value, other)
        if outcome.kind is Kind.UNCHECKED and outcome.error == 0 and (either := value or other):
            if either.status in (_UNREAD if is_operator else calls.HOLDS_NO_DATA) and (
                (value and other) or is_operator
            ):
                continue
            if not (value and other) and either.path == fmt.WRITTEN_PART:
                continue
        if worst is None or (outcome is not EQUAL and _rank(outcome) > _rank(worst)):
            worst = outcome
    if not is_operator and (calls.is_opaque(record) or calls.is_opaque(pair.reference) or _has_other_keys(pair)):
        return worst if worst is not None and worst.kind is Kind.OVER else UNMEASURED
    return worst or NO_DATA


def _has_other_keys(pair: Pair) -> bool:
    return (
        pair.target.line.kind == "value" and pair.target.line.arguments.keys() != pair.reference.line.arguments.keys()
    )


def _rank(outcome: Outcome) -> tuple[int, float]:
    return _SEVERITY[outcome.kind], outcome.error / outcome.allowed if 0 < outcome.allowed < math.inf else 0.0


def count_coverage(measured: Measured, judgement: Judgement) -> Counted:
    """The counts over both runs, and the calls that are neither judged nor covered."""
    pairs = measured.pairing.pairs.values()
    outcomes = [(pair, call_outcome(pair, judgement)) for pair in pairs]
    compared = [pair for pair, outcome in outcomes if outcome.kind is not Kind.UNCHECKED]
    idle = [pair for pair, outcome in outcomes if outcome is NO_DATA and pair.certain and _gives_nothing(pair)]
    checked = {
        each for key, outcome in judgement.outcomes.items() if outcome.kind is not Kind.UNCHECKED for each in key
    }
    coverage, examples, uncovered = Coverage(), [], set[Record]()
    for side, view in enumerate(measured.views):
        paired, judged, viewing = (
            {(pair.target, pair.reference)[side] for pair in group} for group in (pairs, compared, idle)
        )
        lasting = last_writes(view.records) - judged
        if measured.pairing.compiled:
            lasting = {write for write in lasting if not _is_in_compared_buffer(write, judged, checked)}
        elif measured.target.header.format == measured.reference.header.format:
            lasting |= _dead_ends(view.records, paired)
        unchecked = _unchecked(view.records, judged, viewing - lasting, checked, lasting)
        unchecked += [
            record
            for record, value in last_views(view.records)
            if record not in paired and not shows_all(value.content)
        ]
        unseen = _beyond_graphs(measured, side, [r for r in unchecked if r not in lasting], compared)
        unchecked = [record for record in dict.fromkeys(unchecked) if record not in unseen]
        total, own = len(view.records) + len(view.set_aside), len((judged | viewing).difference(unchecked, unseen))
        covered = total - own - len(unchecked) - len(unseen)
        names = [[f"{record.name} (step {record.step})" for record in group[:3]] for group in (unchecked, [*unseen])]
        coverage.add(Coverage(total, len(paired), own, covered, names[0], len(unseen), names[1]))
        examples += [(side, record) for record in unchecked[:3]]
        uncovered.update(unchecked, unseen)
    return Counted(coverage, examples, uncovered)


def _gives_nothing(pair: Pair) -> bool:
    """Whether both calls only view, allocate or hand on. A stage with no results has done work that was not seen."""
    return not calls.is_stage(pair.target) and bool(pair.target.outputs) == bool(pair.reference.outputs)


def _unchecked(
    records: Sequence[Record],
    judged: set[Record],
    idle: set[Record],
    checked: set[Content | None],
    lasting: set[Record],
) -> list[Record]:
    """The calls of one run that are neither judged nor covered.

    A call is covered if its module was judged, or if all that it made flows into judged calls. `idle` calls give
    nothing in either run, and `lasting` ones write what outlives the step and was not measured.
    """
    reaches_judged: set[Content] = set()
    written_for_judged: set[str | None] = set()  # the names of calls whose memory such a value lies in
    judged_later: set[tuple[int | None, str, str]] = set()  # root call, phase and kind
    recomputed = {_call(record) for record in records if record.line.flags and record.recomputed}
    repeated = recomputed and recomputed & {_call(r) for r in records if r.line.phase == "forward" and not r.recomputed}
    touched = _touched(records) if all(r.line.kind == "op" or calls.is_stage(r) for r in records) else None
    has_modules, scales_losses = any(record.line.call is not None for record in records), False

    def is_covered(record: Record, feeds: list[bool]) -> bool:
        line, is_kernel = record.line, calls.is_described(record) and not calls.is_stage(record)
        return (
            _is_inside(record, judged)
            or _only_feeds(record, feeds)
            or _only_moves_checked(record, checked)
            or (has_modules and _keeps_books(record))
            or _clears_gradients(record)
            or (is_kernel and all(value.content in checked for value in record.outputs))
            or (line.phase == "optimizer" and line.kind == "op" and (line.root, "optimizer", "module") in judged_later)
            or (record.recomputed and (line.root, "backward", line.kind) in judged_later and _call(record) in repeated)
        )

    unchecked = []
    for record in reversed(records):
        line = record.line
        if line.kind == "op" and record.parent in judged and record.parent.outputs and record not in lasting:
            continue  # most calls; what they read is among their module's inputs, or was made inside it
        is_judged = record in judged
        feeds = [
            v.content in reaches_judged or (v.written and record.name in written_for_judged) for v in record.outputs
        ]
        if is_judged or any(feeds) or (line.kind == "module" and record in idle):
            reaches_judged.update([value.content for value in record.inputs])
            reaches_judged.update([earlier for value in record.inputs if (earlier := value.content.replaces)])
            written_for_judged.update([value.content.producer_name for value in record.inputs])
        if is_judged and record.outputs:
            judged_later.add((line.root, line.phase, line.kind))
        scales_losses |= line.kind == "op" and scales_loss(line.op)
        is_lost = record in lasting or (touched is not None and _allocates_unread(record, touched))
        if is_lost or not (is_judged or record in idle or is_covered(record, feeds)):
            unchecked.append(record)
    unchecked.reverse()
    return [record for record in unchecked if not (scales_losses and calls.keeps_loss_scale(record))]


def _call(record: Record) -> tuple[int | None, str, str]:
    return record.line.root, record.module, record.line.op


def _touched(records: Sequence[Record]) -> set[object]:
    """The values that some call refers to, and the forms of those that one overwrites."""
    given = [value.content for record in records for value in record.inputs]
    overwritten = ((c.line.shape, c.line.dtype) for c in given if c.line.status in (fmt.DESTINATION, fmt.UNINITIALISED))
    return {*given, *(c.replaces for c in given), *(c.producer_name for c in given), *overwritten}


def _allocates_unread(record: Record, touched: Collection[object]) -> bool:
    """With no module records, a kernel that the dispatcher does not see leaves only this, if its result is the last."""
    if record.line.call is None or not record.outputs or not allocates(record.line.op):
        return False
    made = record.outputs[0].content
    return made.size > 0 and not any(
        each in touched for each in (made, record.name, (made.line.shape, made.line.dtype))
    )


def _is_inside(record: Record, judged: Collection[Record]) -> bool:
    outer = record.parent
    while outer is not None and not (outer in judged and outer.outputs):
        outer = outer.parent
    return outer is not None


def _only_feeds(record: Record, feeds: list[bool]) -> bool:
    if not record.outputs and (record.kind == "value" or calls.is_stage(record) or calls.is_opaque(record)):
        return record.kind == "op"
    is_constant = not record.inputs and record.kind == "op" and "random" not in record.flags
    if is_constant and record.call is not None:
        return True  # a constant that a module makes for itself counts only through the calls that use it
    if record.kind == "op" and feeds[:1] == [True] and not any(value.written for value in record.outputs):
        return True  # its further results are by-products, such as attention's logsumexp
    return all(
        is_fed or value.status in calls.HOLDS_NO_DATA or value.device == "meta" or value.path == fmt.WRITTEN_PART
        for is_fed, value in zip(feeds, record.outputs, strict=True)
    )


def _only_moves_checked(record: Record, checked: set[Content | None]) -> bool:
    """Whether it is a cast or a copy of something that was compared, or of such a copy."""
    while calls.is_transparent(record):
        sources = [value.content for value in record.inputs if value.status != fmt.DESTINATION]
        if len(sources) != 1:
            return False
        if sources[0] in checked or (sources[0].base in checked and sources[0].base is not None):
            return True
        if (maker := sources[0].producer) is None:
            return False
        record = maker
    return False


def _keeps_books(record: Record) -> bool:
    """Whether it works on integers alone. Masks and positions count only through the calls that use them."""
    return record.kind == "op" and all(is_discrete(value.dtype) for value in (*record.inputs, *record.outputs))


def _clears_gradients(record: Record) -> bool:
    """`zero_grad` does so in place on request. The next sum shows whether it did."""
    return record.call is None and base_name(record.op) == "zero" and all(v.role != "parameter" for v in record.inputs)


def _dead_ends(records: Sequence[Record], paired: set[Record]) -> set[Record]:
    """One-sided operators inside modules whose real result no call reads. It may be kept, as a growing cache is."""
    lone = (r for r in records if r.parent is not None and r.line.kind == "op" and r not in paired)
    computing = [r for r in lone if r.phase == "forward" and r.inputs and r.outputs and not calls.is_transparent(r)]
    if not computing:
        return set()
    given = [v.content for r in records for v in (r.inputs if r.line.kind == "op" else (*r.inputs, *r.outputs))]
    read = {*given, *(content.base for content in given), *(content.replaces for content in given)}
    return {
        record
        for record in computing
        if not (record.recomputed or is_discrete(record.outputs[0].dtype) or record.outputs[0].content.size < 2)
        and not any(value.written or value.content in read for value in record.outputs)
        and not (calls.is_view(record) and shows_all(record.outputs[0].content))  # its readers name its base
    }


def _is_in_compared_buffer(write: Record, judged: set[Record], checked: set[Content | None]) -> bool:
    """A compiled graph shows a write only as the whole buffer after the module's call."""
    names = {
        (value.content.base or value.content).line.name for value in (*write.inputs, *write.outputs) if value.written
    }
    after = write.parent.outputs if write.parent in judged else []
    return any(value.written and value.name and value.name in names and value.content in checked for value in after)


def _beyond_graphs(
    measured: Measured, side: int, unchecked: list[Record], compared: Sequence[Pair]
) -> dict[Record, None]:
    """Those that no compiled dump can hold, provided that each phase was checked. A whole call of the model is not."""
    if not measured.pairing.compiled or not unchecked:
        return {}
    mine, theirs = measured.views[side].records, measured.views[1 - side].records
    done = {((pair.target, pair.reference)[side].root, pair.target.phase) for pair in compared if pair.outputs}
    roots, models = {root for root, _ in done}, {record.module for record in theirs if record.call is not None}
    inside = (r for r in mine if r.call is not None and r.outputs and (r.module in models or calls.in_graph(r)))
    if not {(r.root, r.phase) for r in inside if r.phase != "optimizer" and not r.recomputed} <= done:
        return {}
    if not {r.root for r in mine if calls.in_graph(r)} <= roots:
        return {}
    return dict.fromkeys(unchecked)
