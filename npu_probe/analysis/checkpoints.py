"""`compare` on two checkpoints: which tensors differ, are missing, or were renamed, fused or transposed."""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from rapidfuzz import fuzz

from npu_probe.analysis import thresholds
from npu_probe.analysis.align.names import ModuleMap
from npu_probe.analysis.distance import Distances, Special
from npu_probe.analysis.explain.differences import between
from npu_probe.analysis.explain.where import locate
from npu_probe.analysis.plan import Dump
from npu_probe.analysis.result import Comparison, Coverage, Culprit, Ranked
from npu_probe.analysis.step_comparison import Tolerance
from npu_probe.analysis.verdict import format_checkpoints
from npu_probe.errors import DumpError
from npu_probe.layouts.derived import Derived, bits
from npu_probe.layouts.ports.cuts import Cut, Cutter, Shape, unused_rows
from npu_probe.layouts.ports.links import link_by_content, link_unordered
from npu_probe.layouts.ports.mixups import mixups
from npu_probe.layouts.ports.search import is_constant
from npu_probe.layouts.ports.weights import Link, Weight, kind_of, numbers_in
from npu_probe.numerics.dtypes import ROUNDOFF
from npu_probe.storage.checkpoints import is_checkpoint, read_checkpoint
from npu_probe.storage.reader import Run
from npu_probe.storage.records import Content

_SIDES = ("target", "reference")
_PASSING = ("equal", "rounding", "tied", "accepted")
_MOST_LOCATED = 16  # each is read once more, and all tensors may differ
_LAYOUT_NOTE = (
    "Only a run shows whether the model reads a fused, transposed or reordered tensor as it is stored. Compare two "
    "runs, or give the order of the parts as a list in --map."
)


@dataclass(frozen=True)
class TensorPair:
    """A tensor of one checkpoint beside the other's, or beside its rows there."""

    target: str | None  # None if only the reference has it
    reference: str | None
    outcome: str  # "equal", "rounding", "differs", "missing", "tied", "accepted" or "unchecked"
    error: float = 0.0  # relative L2
    detail: str = ""


@dataclass(kw_only=True)
class CheckpointComparison(Comparison):
    """The result of `compare` on two checkpoints. Its coverage counts tensors."""

    tensors: list[TensorPair] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return format_checkpoints(self)


def compare_checkpoints(
    target: Dump, reference: Dump, names: ModuleMap | None, tolerance: Tolerance
) -> CheckpointComparison:
    """One tensor of each is in memory at a time, and the last few fused ones."""
    mine, theirs = _read(target), _read(reference)
    modules = [{name.rpartition(".")[0] for name in side} for side in (mine, theirs)]
    renamed = names.names(modules[1], modules[0]) if names else {module: module for module in modules[1]}
    sides = _weights(mine, {module: module for module in modules[0]}), _weights(theirs, renamed)
    pinned = {new for old, new in renamed.items() if names and names.has_entry(old)}
    links = link_unordered(*sides, pinned, names.fusions(modules[0], renamed) if names else [])
    links += _tied_links(sides, links)
    wholes: dict[Weight, list[Link]] = defaultdict(list)
    for link in links:
        wholes[link.whole].append(link)
    misnamed, cutter = mixups(links), Cutter()
    odd = _odd_layouts(wholes) | _left_behind(links) | misnamed
    pairs = [_judged(link, cutter, tolerance, odd.get(link.whole)) for link in links]
    pairs += [*_unused(wholes, cutter), *_lone(sides, links)]
    pairs = [_accepted(pair, tolerance.accept) for pair in pairs]
    result = CheckpointComparison(tensors=sorted(pairs, key=lambda pair: _natural(pair.target or pair.reference or "")))
    _conclude(result, {whole: own for whole, own in wholes.items() if whole not in misnamed}, len(mine) + len(theirs))
    result.culprits[:_MOST_LOCATED] = [
        _located(each, links, cutter, tolerance) for each in result.culprits[:_MOST_LOCATED]
    ]
    result.notes[:0] = names.unmatched() if names else ()
    return result


def _read(path: Dump) -> dict[str, Content]:
    if isinstance(path, Run) or not is_checkpoint(path):
        place = path.path if isinstance(path, Run) else path
        raise DumpError(f"{place} is no checkpoint. Give two safetensors files or folders of them, or two dumps.")
    return read_checkpoint(path)


def _weights(tensors: dict[str, Content], modules: dict[str, str]) -> list[Weight]:
    """A module's `weight` comes first, as it does in a model."""
    found = []
    for name, content in tensors.items():
        module, _, path = name.rpartition(".")
        lazy = Derived(content, content.line.shape, functools.partial(bits, content))
        found.append(Weight(modules[module], path, name, lazy))
    return sorted(found, key=lambda weight: (_natural(weight.module), weight.path != "weight", weight.path))


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _may_be_tied(weight: Weight) -> bool:
    return weight.is_matrix and not numbers_in(weight.name)


def _tied_links(sides: Sequence[list[Weight]], links: list[Link]) -> list[Link]:
    """Content cannot choose between the copies of a renamed weight. The one with the likeliest name stands for all."""
    linked = {weight for link in links for weight in (link.part, link.whole)}
    free = [[weight for weight in side if weight not in linked and _may_be_tied(weight)] for side in sides]
    chosen = []
    for own, others in zip(free, free[::-1], strict=True):
        likeness = {w: max((fuzz.ratio(w.place, other.place) for other in others), default=0) for w in own}
        chosen.append(list({_bits_of(w): w for w in sorted(own, key=likeness.__getitem__)}.values()))
    return link_by_content(*chosen)


def _contents(link: Link, cutter: Cutter) -> tuple[Content, Content]:
    """The target's and the reference's."""
    whole = cutter.of_weight(link.whole.content, link.cut) if link.cut else link.whole.content
    return (link.part.content, whole) if link.side else (whole, link.part.content)


def _rounding(dtypes: set[str]) -> float:
    return sum(ROUNDOFF.get(dtype, 0.0) for dtype in dtypes) * (len(dtypes) > 1 and dtypes <= ROUNDOFF.keys())


def _located(culprit: Culprit, links: Sequence[Link], cutter: Cutter, tolerance: Tolerance) -> Culprit:
    """With the ranges of the target's tensor that differ."""
    pairs = [_contents(link, cutter) for link in links if link.of(0).name == culprit.name]
    if not pairs or (pairs[1:] and pairs[0][0] is pairs[1][0]) or not (apart := between(*pairs[0], pairs)):
        return culprit
    rounded = thresholds.WEIGHT_MARGIN * _rounding({each.line.dtype for each in pairs[0]})
    where = locate(apart, 0.0 if tolerance.exact else tolerance.rtol or rounded)
    return replace(culprit, where=where, tensor=culprit.name, tensor_call=culprit.name) if where else culprit


def _judged(link: Link, cutter: Cutter, tolerance: Tolerance, odd: str | None) -> TensorPair:
    """Nothing computes a checkpoint, so only another dtype excuses a difference: one rounding of each element."""
    a, b = _contents(link, cutter)
    names, layout = (link.of(0).name, link.of(1).name), _layout(link.cut)
    if a.line.shape != b.line.shape:
        layout = f"shape {list(a.line.shape)} against {list(b.line.shape)}"
        if not _is_regrouped(a.line.shape, b.line.shape):
            return TensorPair(*names, "differs", math.inf, layout)
    distance = Distances().between(a, b)
    if distance is None:
        return TensorPair(*names, "unchecked", math.inf, f"{a.line.dtype} cannot be compared with {b.line.dtype}")
    if odd is not None:
        return TensorPair(*names, "differs", distance.error, odd)
    if distance.identical:
        return TensorPair(*names, "equal", 0.0, layout)
    dtypes = {a.line.dtype, b.line.dtype}
    unit = _rounding(dtypes)
    is_within = (
        distance.symmetric <= tolerance.rtol if tolerance.rtol else max(distance.symmetric, distance.peak_error) <= unit
    )
    if is_within and not tolerance.exact:
        return TensorPair(*names, "rounding", distance.error, layout)
    facts = [layout, f"{a.line.dtype} against {b.line.dtype}" * (len(dtypes) > 1)]
    facts.append("NaN or Inf in other places" * (distance.special is Special.NONFINITE))
    return TensorPair(*names, "differs", distance.error, ", ".join(filter(None, facts)))


def _is_regrouped(a: Shape, b: Shape) -> bool:
    """Whether one only joins dimensions of the other, which leaves each element in its place."""
    mine, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b))
    return 0 not in mine and (mine <= theirs or theirs <= mine)


def _layout(cut: Cut | None) -> str:
    if cut is None:
        return ""
    rows = "" if cut.is_all else f"rows {cut.rows[0]} to {cut.rows[-1]}"
    facts = (
        rows if cut.is_range else "rows in another order",
        "transposed" * (cut.transposes_whole != cut.transposes_part),
    )
    return ", ".join(filter(None, facts))


def _odd_layouts(wholes: dict[Weight, list[Link]]) -> dict[Weight, str]:
    """Tensors that are laid out otherwise than most of their kind, or that keep their name and not their rows."""
    cuts = [link.cut for links in wholes.values() for link in links if link.cut]
    transposes = any(cut.whole != cut.part and cut.transposes_whole != cut.transposes_part for cut in cuts)
    kinds: dict[Hashable, dict[Weight, str]] = defaultdict(dict)
    odd = {}
    for whole, links in wholes.items():
        first = links[0]
        if first.cut and first.part.name == whole.name and len(links) == 1:
            is_turned = first.part.shape == whole.shape and not transposes
            if is_turned or not first.cut.is_range or first.cut.rows[0]:
                odd[whole] = _layout(first.cut)
        stored = sorted(links, key=lambda link: link.cut.rows[0] if link.cut else 0)
        parts = ", ".join(
            dict.fromkeys(f"{kind_of(link.part.place)} ({_layout(link.cut) or 'as it is'})" for link in stored[:4])
        )
        kinds[frozenset(kind_of(each.place) for link in links for each in (link.part, whole)), whole.shape][whole] = (
            parts
        )
    for members in kinds.values():
        usual = Counter(members.values()).most_common(1)[0][0]
        odd |= {
            whole: f"it holds {own}, and others of its kind {usual}" for whole, own in members.items() if own != usual
        }
    return odd


def _left_behind(links: list[Link]) -> dict[Weight, str]:
    """Vectors with an element for each row of their module's matrix, whose rows were permuted without them."""
    permuted = {
        link.of(0).module: cut.all_rows
        for link in links
        if (cut := link.cut) and link.whole.is_matrix and cut.is_all and not cut.is_range
        if not (cut.transposes_whole or cut.transposes_part)
    }
    return {
        link.whole: "it keeps its order, and the rows of its weight do not"
        for link in links
        if link.cut is None and link.whole.shape == (permuted.get(link.of(0).module),)
        if not is_constant(link.whole.content)
    }


def _unused(wholes: dict[Weight, list[Link]], cutter: Cutter) -> Iterator[TensorPair]:
    """Rows of a fused tensor that the other checkpoint lacks. Zeros are padding."""
    for whole, links in wholes.items():
        cuts = [link.cut for link in links if link.cut]
        if cuts and len(rows := unused_rows(cuts)):
            rest = Cut(whole.shape, (len(rows), cuts[0].width), rows, cuts[0].transposes_whole)
            summary = cutter.of_weight(whole.content, rest).summary
            if summary.norm or summary.nan_count or summary.inf_count:
                detail = f"only the {_SIDES[links[0].side]} has {len(rows):,} of its rows, from row {rows[0]} on"
                yield TensorPair(*_on(links[0].side, whole.name), "missing", math.inf, detail)


def _lone(sides: Sequence[list[Weight]], links: list[Link]) -> Iterator[TensorPair]:
    """A file holds a tied weight once, or under each of its names."""
    linked = {weight for link in links for weight in (link.part, link.whole)}
    free = [{weight.place: weight for weight in side if weight not in linked} for side in sides]
    for place in free[0].keys() & free[1].keys():
        a, b = free[0].pop(place), free[1].pop(place)
        yield TensorPair(a.name, b.name, "differs", math.inf, f"shape {list(a.shape)} against {list(b.shape)}")
    for side, weights in enumerate(sides):
        copies = {_bits_of(w): w for w in weights if free[side] and w in linked and _may_be_tied(w)}
        for weight in free[side].values():
            if (twin := copies.get(_bits_of(weight))) is not None and not numbers_in(weight.name):
                yield TensorPair(
                    *_on(side, weight.name), "tied", 0.0, f"only the {_SIDES[side]} has it, as a copy of {twin.name}"
                )
            else:
                yield TensorPair(*_on(side, weight.name), "missing", math.inf, f"only the {_SIDES[side]} has it")


def _bits_of(weight: Weight) -> Hashable:
    return weight.shape, weight.content.summary.fingerprint


def _on(side: int, name: str) -> tuple[str | None, str | None]:
    return (None, name) if side else (name, None)


def _accepted(pair: TensorPair, patterns: tuple[str, ...]) -> TensorPair:
    name = pair.target or pair.reference or ""
    is_known = any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in patterns)
    if pair.outcome in _PASSING or not is_known:
        return pair
    return TensorPair(pair.target, pair.reference, "accepted", pair.error, pair.detail)


def _conclude(result: CheckpointComparison, wholes: dict[Weight, list[Link]], count: int) -> None:
    pairs, culprits = result.tensors, dict[str, Culprit]()
    for pair in sorted(pairs, key=lambda pair: -pair.error):
        name = pair.target or pair.reference or ""
        module = name.rpartition(".")[0]
        if pair.outcome in ("differs", "missing"):
            detail = f"{name}: {pair.detail or 'it differs'}."
            culprit = Culprit(
                name, module, "tensor", "forward", 0, 0, None, pair.error, 0.0, "weight", detail, parameter=name
            )
            culprits.setdefault(name, culprit)
        elif pair.outcome == "unchecked":
            result.gaps.append(f"{name} was not checked: {pair.detail}.")
        if 0 < pair.error < math.inf:
            result.ranking.append(Ranked(name, "forward", pair.error, -20 * math.log10(pair.error)))
    result.culprits = list(culprits.values())
    result.same_bits = all(pair.outcome in ("equal", "tied") for pair in pairs)
    result.largest_error = max((pair.error for pair in pairs if pair.outcome == "rounding"), default=0.0)
    both = [pair for pair in pairs if pair.target and pair.reference]
    judged = [pair for pair in both if pair.outcome != "unchecked"]
    paired, checked = (len({p.target for p in each}) + len({p.reference for p in each}) for each in (both, judged))
    result.coverage = Coverage(count, paired, checked, sum(pair.outcome == "tied" for pair in pairs))
    for whole, links in wholes.items():
        stored = sorted(links, key=lambda link: link.cut.rows[0] if link.cut else 0)
        mine, theirs = ([*dict.fromkeys(link.of(side).name.rpartition(".")[0] for link in stored)] for side in (0, 1))
        is_bias = stored[0].cut is not None and not whole.is_matrix  # a part may have none
        if mine != theirs and whole.path == stored[0].part.path and len(whole.shape) != 3 and not is_bias:
            result.map[", ".join(mine)] = theirs if len(theirs) > 1 else theirs[0]
    result.notes += [_LAYOUT_NOTE] * any(link.cut for links in wholes.values() for link in links)
