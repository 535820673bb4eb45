"""Brings two runs that lay their tokens out differently to one call each, with a row for each token that both have."""

import functools
from dataclasses import replace

from npu_probe.analysis.align.lone_tokens import LoneTokens
from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import is_update
from npu_probe.layouts.ranks.token_rows import with_token_rows
from npu_probe.layouts.tokens.calls import ModelCall, model_calls
from npu_probe.layouts.tokens.matched import MatchedTokens, match_tokens
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record

_NEEDS_ROWS = "Record both with `npu-probe run --task tokens`, which compares them token by token."
_NO_ROWS = f"The runs lay their tokens out differently, and statistics cannot tell them apart. {_NEEDS_ROWS}"
_MAY_BE_PADDING = f"If the runs only pad the same tokens differently, that is no fault. {_NEEDS_ROWS}"
_WEIGHTED = "The losses were added up as they were differentiated: each times the gradient that it was given."
_SHIFTED = "The runs count positions from different starts, so rotary tables were compared only by their effect."


def by_token(target: View, reference: View) -> tuple[View, View]:
    """Runs with one layout stay as they are, but can find their tokens if their dumps have rows."""
    views = target, reference
    if any(view.header.format != fmt.FORMAT_NAME for view in views):
        return views
    are_alike = _given(target) == _given(reference)
    if not all(has_rows(view.header) for view in views):
        return views if are_alike else _from_statistics(*views)
    find = functools.cache(functools.partial(tokens_of, *views))
    target = replace(target, tokens=find)
    tokens = None if are_alike else find()
    return _aligned(tokens, target, reference) if tokens and tokens.differ_in_layout() else (target, reference)


def has_rows(header: fmt.Header) -> bool:
    return header.format == fmt.FORMAT_NAME and header.config.get("task") in ("tokens", "tensor")


def tokens_of(*views: View) -> MatchedTokens | None:
    is_sketched = any(view.header.config.get("task") != "tensor" for view in views)
    return match_tokens([model_calls(view.records) for view in views], is_sketched)


def _given(view: View) -> list[object]:
    roots = (r for r in view.records if r.parent is None and r.line.kind == "module" and r.line.phase == "forward")
    return [(value.shape, value.fingerprint) for root in roots for value in root.inputs if value.role == "activation"]


def _from_statistics(target: View, reference: View) -> tuple[View, View]:
    """Such a dump holds up to 64 ids. With more, only their shapes can hint at another layout."""
    calls = [model_calls(view.records) for view in (target, reference)]
    if (tokens := match_tokens(calls, is_sketched=True)) is not None:
        differ = tokens.differ_in_layout()
    else:
        mine, theirs = ({call.ids.fingerprint for call in own} for own in calls)
        if mine <= theirs or theirs <= mine or _shapes(calls[0]) == _shapes(calls[1]):
            return target, reference
        differ = _shapes(calls[0], -1) != _shapes(calls[1], -1)
        target = target if differ else target.noting(_MAY_BE_PADDING)
    if not differ:
        return target, reference
    return replace(target, records=[], gaps=(*target.gaps, _NO_ROWS)), replace(reference, records=[])


def _shapes(calls: list[ModelCall], end: int | None = None) -> list[tuple[int, ...]]:
    return [call.ids.shape[:end] for call in calls]


def _aligned(tokens: MatchedTokens, *views: View) -> tuple[View, View]:
    lone, shared = LoneTokens(tokens, [view.splits_batch for view in views]), tokens.shared
    have_losses = all(any(not value.shape for value in calls[0].root.outputs) for calls in tokens.calls)
    notes = [*[_SHIFTED] * shared.is_shifted, *[_WEIGHTED] * (have_losses and tokens.is_accumulated), *lone.notes]
    target, reference = (_merged(view, tokens, side) for side, view in enumerate(views))
    target = replace(target, gaps=(*target.gaps, *lone.gaps), culprits=(*target.culprits, *lone.culprits))
    return target.noting(*notes), reference


def _merged(view: View, tokens: MatchedTokens, side: int) -> View:
    """Updates and other models stay. Code without weights, such as a loss or a sampler, counts by its effect."""
    inside = {record for call in tokens.calls[side] for record in call.records}
    others = [r for r in view.records if r not in inside and r.kind != "op" and not _is_loose(r)]
    others = [r for r in others if tokens.has_all_tokens or not is_update(r)]
    kept = set(others)
    set_aside = view.set_aside + [record for record in view.records if record not in kept]
    records = tokens.mergers[side].records + others
    assemblies = with_token_rows(view.assemblies, tokens.mergers[side].holders.values())
    return replace(view, records=records, set_aside=set_aside, token_count=len(tokens.shared), assemblies=assemblies)


def _is_loose(record: Record) -> bool:
    given = (record.forward or record).inputs
    return record.kind == "module" and record.parent is None and all(value.role != "parameter" for value in given)
