"""Says what was inferred of a port, and what could not be compared."""

from collections.abc import Iterable, Iterator, Sequence

from rapidfuzz.distance import Prefix

from npu_probe.analysis.align.ported.modules import Partners, Trees
from npu_probe.analysis.align.ported.parameters import is_measurable
from npu_probe.analysis.align.ported.suspects import Suspect
from npu_probe.analysis.align.ported.twins import Twins
from npu_probe.layouts.ports.weights import Link, kind_of

Names = dict[str, str | list[str]]
OPERATORS = "Operators were compared only in modules that run the same code on the same shapes, and in the loss."
_REMEDY = "Record both runs with `--task tensor`."
_MOST_NAMED = 4


def inferred_names(trees: Trees, partners: Partners) -> Names:
    """As `map` takes them, with the reference's own paths. Several of the target's share a key, between commas."""

    def own(path: str) -> str:
        return trees[1].calls[path][0].line.module

    names: Names = {mine: own(theirs) for mine, theirs in partners.pairs.items() if mine != own(theirs)}
    for fused in partners.fused:
        parts = [link.part.module for link in sorted(fused.links, key=lambda each: each.cut.rows[0] if each.cut else 0)]
        names |= {", ".join(parts): own(fused.module)} if fused.side else {fused.module: list(map(own, parts))}
    order = {path: place for place, path in enumerate(trees[0].calls)}
    return dict(sorted(names.items(), key=lambda entry: order[entry[0].partition(", ")[0]]))


def describe(trees: Trees, links: Sequence[Link], twins: Twins, names: Names) -> Iterator[str]:
    """Call it before the reference's records get other names."""
    if names:
        fused = {mine: theirs for mine, theirs in names.items() if isinstance(theirs, list) or ", " in mine}
        mine, theirs = next(iter((fused or names).items()))
        example = " with ".join(short(each.split(", ") if isinstance(each, str) else each) for each in (mine, theirs))
        yield f"Modules with other names were paired, such as {example}. To see and edit all pairs: --write-map FILE."
    for side, tree in enumerate(trees):
        paired = {calls.records[side].module for calls in twins.pairs}
        if lone := [path for path in tree.calls if path not in paired and tree.parent[path] in paired]:
            whose = ("target", "reference")[side]
            yield f"The {whose}'s {some_kinds(lone)} had no partner, and only the modules around were judged."
    if twins.conventions:
        places = (f"`{edge.terms[0].paths[0]}` of {calls.records[0].module}" for calls, edge in twins.conventions)
        yield (
            f"The runs differ in {some_kinds(places)}, and agree again behind that. It was taken for another "
            "convention, and only the modules around were judged."
        )
    if uncut := [link.whole.name for link in links if not is_measurable(link)]:
        yield f"Statistics cannot be split or transposed, so {some_kinds(uncut)} counted only by effect. {_REMEDY}"


def gaps(twins: Twins, suspects: Sequence[Suspect], lost: Sequence[str]) -> Iterator[str]:
    """`lost` are the modules of a follower that took values which are compared nowhere."""
    yield from [f"{each.detail}. {_REMEDY}" for each in suspects if each.habit is None][:1]
    if unchecked := twins.unchecked_gradients():
        yield f"The gradient or update of {some_kinds(unchecked)} could not be compared. {_REMEDY}"
    if lost:
        yield f"{some_kinds(lost)} took values that were not compared. Record it without --follow."


def short(paths: Sequence[str]) -> str:
    """With the start that they share said once: `attn.{q, k, v}`."""
    start = min((Prefix.similarity(paths[0].split("."), path.split(".")) for path in paths[1:]), default=0)
    ends = ", ".join(".".join(path.split(".")[start:]) for path in paths)
    return ".".join([*paths[0].split(".")[:start], f"{{{ends}}}"]) if start else ends


def some_kinds(paths: Iterable[str]) -> str:
    """A few of them, with `*` for the number of a layer."""
    kinds = list(dict.fromkeys(map(kind_of, paths)))
    return ", ".join(kinds[:_MOST_NAMED]) + f" and {len(kinds) - _MOST_NAMED} more" * (len(kinds) > _MOST_NAMED)
