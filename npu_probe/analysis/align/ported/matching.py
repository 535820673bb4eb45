"""The pass itself: tells a port from a twin, and links, pairs and rewrites it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_probe.analysis.align.names import ModuleMap
from npu_probe.analysis.align.ported import notes
from npu_probe.analysis.align.ported.edges import Edges
from npu_probe.analysis.align.ported.modules import Trees, pair_modules
from npu_probe.analysis.align.ported.parameters import Parameters
from npu_probe.analysis.align.ported.renaming import renamed
from npu_probe.analysis.align.ported.suspects import Suspects, find_suspects
from npu_probe.analysis.align.ported.taken import Taken
from npu_probe.analysis.align.ported.twins import Twins
from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import in_graph, is_described, is_stage
from npu_probe.layouts.ports.cuts import Cutter
from npu_probe.layouts.ports.forms import is_flattened
from npu_probe.layouts.ports.links import link_weights
from npu_probe.layouts.ports.search import are_equal, have_equal_statistics
from npu_probe.layouts.ports.tree import Tree, activations, has_residual, is_forward_call, own_parameters
from npu_probe.layouts.ports.weights import Basis, Link, kind_of
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.records import Record

_Calls = dict[str, Record]  # the last call of each module


class Matched(NamedTuple):
    """Two views in which the calls that belong together have one name, and what was inferred on the way."""

    target: View
    reference: View
    links: Sequence[Link] = ()  # for the next step, when the weights will no longer be equal
    names: notes.Names = {}  # noqa: RUF012
    suspects: Suspects = Suspects()


def match_port(target: View, reference: View, given: ModuleMap | None = None, known: Sequence[Link] = ()) -> Matched:
    """Twins come back as they are. The map must have been applied."""
    views = target, reference
    if any(view.header.format != FORMAT_NAME for view in views):
        return Matched(*views)
    mine, theirs = ({record.module: record for record in view.records if is_forward_call(record)} for view in views)
    if not (mine and theirs) or any(in_graph(call) for side in (mine, theirs) for call in side.values()):
        return Matched(*views, known)
    fusions = given.fusions(mine, {call.line.module: path for path, call in theirs.items()}) if given else []
    is_port = bool(known or fusions) or any(view.marks and view.marks.took is not None for view in views)
    is_port = is_port or _differ_in_edges(mine, theirs, given is not None)
    if not (is_port or _differ_in_weights(mine, theirs, any(view.assemblies for view in views))):
        return Matched(*views)
    copies = target.copied(), reference.copied()
    trees = Tree(copies[0].records), Tree(copies[1].records, reference.rename)
    pinned = {path for path, call in theirs.items() if given and given.has_entry(call.line.module)}
    first, second = ([each for each in tree.weights if each.content.summary.norm is not None] for tree in trees)
    links = link_weights(first, second, known, pinned, fusions)
    if not (is_port or _is_another_model(trees, links)):
        return Matched(*views)
    return _as_twins(copies, trees, links, pinned, known)


def _differ_in_edges(mine: _Calls, theirs: _Calls, is_mapped: bool) -> bool:
    """Whether modules of one name are given flattened tokens or a residual in only one run."""
    for path, a in mine.items():
        if (b := theirs.get(path)) is None or is_stage(a) or is_described(a):  # these pair their values by content
            continue
        if a.line.op != b.line.op and (is_mapped or has_residual(a) != has_residual(b)):
            return True
        if a.parent is None and b.parent is None:
            ends = [[activations(values)[:1] for values in (call.inputs, call.outputs)] for call in (a, b)]
            if all(x and y and is_flattened(x[0].shape, y[0].shape) for x, y in zip(*ends, strict=True)):
                return True
    return False


def _differ_in_weights(mine: _Calls, theirs: _Calls, is_merged: bool) -> bool:
    """Whether each run has a weight that the other has not, or that a module of another class holds otherwise.

    Of merged ranks, that is shards in the wrong order, and no port.
    """
    a, b = ({(path, v.path): v for path, call in side.items() for v in own_parameters(call)} for side in (mine, theirs))
    if a.keys() - b.keys() and b.keys() - a.keys():
        return True
    others = (key for key in a.keys() & b.keys() if mine[key[0]].line.op != theirs[key[0]].line.op)
    return not is_merged and any(not are_equal(a[key].content, b[key].content) for key in others)


def _is_another_model(trees: Trees, links: Sequence[Link]) -> bool:
    """Twins too have weights that only one of them uses, such as those of an expert."""
    mine, theirs = ({kind_of(weight.module) for weight in tree.weights} for tree in trees)
    if mine - theirs and theirs - mine:
        return True
    for link in links:
        if link.cut is None and link.part.key != link.whole.key and are_equal(link.part.content, link.whole.content):
            return True
        if link.cut is not None and (link.basis is not Basis.ORDER or _fit(link, links)):
            return True
    return False


def _fit(link: Link, links: Sequence[Link]) -> bool:
    return have_equal_statistics(link.whole.content, [each.part.content for each in links if each.whole is link.whole])


def _as_twins(
    views: tuple[View, View], trees: Trees, links: list[Link], pinned: set[str], known: Sequence[Link]
) -> Matched:
    cutter, taken, old = Cutter(), Taken(views), {link.keys: link for link in known}
    edges, parameters = Edges(cutter, taken), Parameters(links, [tree.weights for tree in trees], cutter)
    partners = pair_modules(trees, links, pinned, edges)
    suspects = find_suspects(trees, links, partners, {link for link in links if link.keys not in old})
    names = notes.inferred_names(trees, partners)
    twins = Twins([view.records for view in views], trees, links, partners, edges, parameters)
    said = list(notes.describe(trees, links, twins, names))
    gaps = list(notes.gaps(twins, suspects, taken.finish()))
    sides = renamed(twins, trees, links, partners)
    if any(_operators(new) < _operators(view.records) for view, new in zip(views, sides, strict=True)):
        said.append(notes.OPERATORS)
    target, reference = (
        replace(view, records=records, marks=view.marks and view.marks._replace(taken=frozenset(taken.values)))
        for view, records in zip(views, sides, strict=True)
    )
    rename = reference.rename
    return Matched(
        replace(target.noting(*said), gaps=(*target.gaps, *gaps)),
        replace(reference, rename=lambda name: parameters.renamed.get(rename(name), rename(name))),
        list((old | {link.keys: link for link in links}).values()),
        names,
        Suspects(suspects, twins.hoisted, twins.routers.unseen),
    )


def _operators(records: Sequence[Record]) -> int:
    return sum(record.line.kind == "op" for record in records)
