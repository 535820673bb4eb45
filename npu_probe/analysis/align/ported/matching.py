"""The pass itself: tells a port from a twin, and links, pairs and rewrites it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_probe.analysis.align.names import ModuleMap
from npu_probe.analysis.align.ported import notes
from npu_probe.analysis.align.ported.edges import Edges
from npu_probe.analysis.align.ported.modules import Trees, pair_modules
from npu_probe.analysis.align.ported.parameters import Parameters, is_measurable
from npu_probe.analysis.align.ported.renaming import renamed
from npu_probe.analysis.align.ported.suspects import Suspects, find_suspects
from npu_probe.analysis.align.ported.taken import Taken
from npu_probe.analysis.align.ported.twins import Twins
from npu_probe.analysis.align.view import View
from npu_probe.analysis.calls import in_graph
from npu_probe.layouts.ports.cuts import Cutter
from npu_probe.layouts.ports.forms import is_flattened
from npu_probe.layouts.ports.links import link_weights
from npu_probe.layouts.ports.search import are_equal, have_equal_statistics
from npu_probe.layouts.ports.tree import Tree, activations, has_residual, is_forward_call, own_parameters
from npu_probe.layouts.ports.weights import Basis, Link, kind_of
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.records import Record

_REMEDY = "Record both runs with `--task tensor`."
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
    links = link_weights(trees[0].weights, trees[1].weights, known, pinned, fusions)
    if not (is_port or _is_another_model(trees, links)):
        return Matched(*views)
    return _as_twins(copies, trees, links, pinned, known)


def _differ_in_edges(mine: _Calls, theirs: _Calls, is_mapped: bool) -> bool:
    """Whether modules of one name are given flattened tokens or a residual in only one run."""
    for path, a in mine.items():
        if (b := theirs.get(path)) is None:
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
    taken = Taken(views)
    cutter, old = Cutter(), {(link.of(0).key, link.of(1).key) for link in known}
    edges, parameters = Edges(cutter, taken), Parameters(links, [tree.weights for tree in trees], cutter)
    partners = pair_modules(trees, links, pinned, edges)
    new = {link for link in links if (link.of(0).key, link.of(1).key) not in old}
    suspects = find_suspects(trees, links, partners, new)
    names = notes.inferred_names(trees, partners)
    twins = Twins([view.records for view in views], trees, links, partners, edges, parameters)
    said = list(notes.describe(trees, twins, names))
    gaps = [f"{each.detail}. {_REMEDY}" for each in suspects if each.habit is None][:1]
    if uncut := [link.whole.name for link in links if not is_measurable(link)]:
        said.append(
            f"Statistics cannot be split or transposed, so {notes.some_kinds(uncut)} was not compared. {_REMEDY}"
        )
    if unchecked := twins.unchecked_gradients():
        gaps.append(f"The gradient or update of {notes.some_kinds(unchecked)} could not be compared. {_REMEDY}")
    if lost := taken.finish():
        gaps.append(f"{notes.some_kinds(lost)} took values that were not compared. Record it without --follow.")
    whole = {link.of(0): link.of(1) for link in links if link.cut is None}
    has_same_parameters = [whole.get(weight) for weight in trees[0].weights] == trees[1].weights
    mine, theirs = renamed(twins, trees, partners, has_same_parameters)
    rename = views[1].rename
    target = replace(views[0].noting(*said), records=mine, gaps=(*views[0].gaps, *gaps))
    reference = replace(
        views[1], records=theirs, rename=lambda name: parameters.renamed.get(rename(name), rename(name))
    )
    target, reference = (
        replace(view, marks=view.marks._replace(taken=frozenset(taken.values))) if view.marks else view
        for view in (target, reference)
    )
    current = {(link.of(0).key, link.of(1).key) for link in links}
    kept = [*links, *(link for link in known if (link.of(0).key, link.of(1).key) not in current)]
    return Matched(target, reference, kept, names, Suspects(suspects, twins.hoisted, twins.routers.unseen))
