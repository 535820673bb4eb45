"""Names the rank of a culprit among merged ranks, and traces a missing reduction back to where the terms arose."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from npu_probe.analysis import calls
from npu_probe.analysis.align.view import View
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.judge.outcomes import Evidence, Finding, Kind
from npu_probe.analysis.measure.slices import slice_distances
from npu_probe.analysis.pair.ports import Port
from npu_probe.analysis.result import Culprit, culprit_at
from npu_probe.layouts.ranks.calls import ODD_RANK
from npu_probe.layouts.ranks.wholes import Whole
from npu_probe.storage.arrays import known_elements
from npu_probe.storage.records import Content, Record, Value

_MOST_NAMED = _MOST_WITNESSES = 4
_STANDS_OUT = 3.0  # times the error of another rank's slice


def on_ranks(facts: Facts, culprits: Mapping[Finding, Culprit]) -> dict[Finding, Culprit]:
    """The culprits of one step. Behind replicas that disagree, a follower was given only one of them."""
    measured, placed = facts.measured, dict[Finding, Culprit]()
    for finding, culprit in culprits.items():
        for side, view in enumerate(measured.views):
            if view.assemblies:
                culprit = _on_side(facts, side, finding, culprit)
        placed[finding] = culprit
        values = zip(measured.views, (finding.value, finding.other), strict=True)
        if any(value and _disagrees(view, value) for view, value in values):
            break
    return placed


def _on_side(facts: Facts, side: int, finding: Finding, culprit: Culprit) -> Culprit:
    measured = facts.measured
    view, pair = measured.views[side], measured.pairing.pairs.get(finding.record)
    value, other = (finding.value, finding.other)[:: -1 if side else 1]
    assembly = view.assemblies.get(value.content) if value else None
    if pair is None:
        return culprit
    record, whose = (pair.target, pair.reference)[side], " of the reference" * side
    maker = record.parent if finding.at_input and record.parent else record
    if culprit.cause in ("attribute", "argument") and (odd := maker.line.arguments.get(ODD_RANK)) is not None:
        return replace(culprit, rank=odd, detail=f"{culprit.detail} Rank {odd}{whose} is set up unlike others.")
    if value is None or other is None or assembly is None or assembly.whole is None:
        return culprit
    if (origin := _unreduced(view, record, value, finding.at_input)) is not None:
        named = _listed(sorted({rank for copy in assembly.reading.copies for rank in copy.ranks}))
        detail = f"Its result on {named}{whose} is only each rank's term of a sum, and no reduction follows before "
        detail += f"`{value.path}` of {record.module or 'the model'}."
        return culprit_at(origin, "collective", detail, culprit.error)
    if finding.evidence is Evidence.NORM and not finding.distance.special:
        norms = f"{finding.distance.target_norm:.4g} against {finding.distance.reference_norm:.4g}"
        culprit = replace(culprit, detail=f"{culprit.detail} Over all ranks its norm is {norms}.")
    if _disagrees(view, value):
        ranks, rest = assembly.whole.ranks, next(c for c in assembly.reading.copies if c is not assembly.whole)
        apart = measured.distances.between(assembly.whole.content, rest.content)
        if apart is None or apart.special or apart.symmetric > min(finding.distance.symmetric, 1.0) / 4:
            where = (
                f"Replicas disagree: that of {_listed(ranks)}{whose} is further off than that of {_listed(rest.ranks)}."
            )
            return replace(culprit, rank=ranks[0], detail=f"{culprit.detail} {where}")
    suspects = (_wrong_parts(*each) for each in itertools.islice(_witnesses(facts, side, finding), _MOST_WITNESSES))
    if ranks := min(filter(None, suspects), key=len, default=[]):
        where = f"The error lies in the part that is held by {_listed(ranks)}{whose}."
        return replace(culprit, rank=ranks[0], detail=f"{culprit.detail} {where}")
    if assembly.reading.is_partial:
        return replace(culprit, detail=f"{culprit.detail} It was summed over {_listed(assembly.whole.ranks)}{whose}.")
    return replace(culprit, rank=record.rank) if record.rank or not side else culprit


def _disagrees(view: View, value: Value) -> bool:
    return value.content in view.assemblies and len(view.assemblies[value.content].reading.copies) > 1


def _unreduced(view: View, record: Record, value: Value, at_input: bool) -> Record | None:
    """The call that gave terms of a sum, if the code that made this value took them for the whole."""
    if value.role in ("parameter", "buffer"):
        return None
    origins: dict[Content, Record] = {}
    inside: dict[Record | None, list[Record]] = defaultdict(list)  # the origins of its children's results

    def is_partial(each: Value) -> bool:
        return each.content in view.assemblies and view.assemblies[each.content].reading.is_partial

    def given(call: Record) -> list[Record]:
        return [origins.get(each.content) or call.parent or call for each in call.inputs if is_partial(each)]

    for call in view.records:
        if call is record:
            break
        for each in call.outputs:
            if is_partial(each) and calls.gradient_owner(call, each) is None:
                inside[call.parent].append(origins.setdefault(each.content, [call, *inside[call], *given(call)][-1]))
    maker = record.parent if at_input else record
    if maker is None or is_partial(value):
        return None
    return next(reversed([*(inside[maker] if _disagrees(view, value) else ()), *given(maker)]), None)


def _witnesses(facts: Facts, side: int, finding: Finding) -> Iterator[tuple[Whole, Content]]:
    """The value, and others whose parts may show the rank after a collective has mixed it, each with its partner.

    Those are the call's other wrong results, and a gathered weight's shards as the optimizer gets them.
    """
    pairs, value = facts.pairs, finding.values[side]
    ports: list[Port] = [finding.values]
    if not finding.at_input:
        ports += [port for port in pairs[finding.record].outputs if facts.judgement.outcome(*port).kind is Kind.OVER]
    elif value.role == "parameter":
        given = (port for pair in pairs.values() if calls.is_update(pair.target) for port in pair.inputs)
        ports += [port for port in given if (own := port[side]) and (own.name, own.role) == (value.name, value.role)]
    for own, other in (port[:: -1 if side else 1] for port in ports):
        found = own and facts.measured.views[side].assemblies.get(own.content)
        if other and found and found.whole:
            yield found.whole, other.content


def _wrong_parts(whole: Whole, other: Content) -> list[int]:
    """The ranks whose slices hold the error, if not all do. Without tensors: those that are empty, NaN or repeated."""
    if whole.owners is None or len(whole.parts) < 2 or not other.size:
        return []
    mine, theirs = known_elements(whole.content), known_elements(other)
    if mine is None or theirs is None or mine.size != theirs.size:
        firsts = {content.summary.fingerprint: rank for rank, content in reversed(whole.parts)}
        odd = [
            rank
            for rank, content in whole.parts
            if content.summary.nan_count or not content.summary.norm or firsts[content.summary.fingerprint] != rank
        ]
    else:
        errors = {rank: each.absolute for rank, each in slice_distances(whole, mine, theirs).items()}
        least = max(_STANDS_OUT * min(errors.values()), max(errors.values()) / _STANDS_OUT)
        odd = sorted((rank for rank in errors if errors[rank] > least), key=lambda rank: -errors[rank])
    return odd if len(odd) < len(whole.parts) else []


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"
