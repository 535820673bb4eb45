"""Weights that are laid out otherwise than the original's, which is a fault only if the module around them disagrees.

Each part of a fused weight is compared with the part that it holds, so a wrong order of q, k and v shows only where the
enclosing module splits the result. That finding is then given to the weight.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from npu_probe.analysis.align.ported.modules import Partners, Trees
from npu_probe.analysis.align.ported.parameters import is_measurable, whole_name
from npu_probe.analysis.result import Culprit
from npu_probe.analysis.thresholds import LEFTOVERS
from npu_probe.layouts.ports.cuts import unused_rows
from npu_probe.layouts.ports.search import have_equal_statistics
from npu_probe.layouts.ports.weights import Link, Weight, kind_of, numbers_in
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.records import Record

_VAGUE = ("computation", "operators", "order", "scale", "shape", "noncontiguous")  # causes that another order explains
_SIDES = ("target", "reference")
_MOST_NAMED = 6


class Suspect(NamedTuple):
    """A weight of the target that would explain a wrong result of the module `scope`."""

    scope: str
    weight: Weight
    call: Record
    cause: str
    detail: str
    habit: Hashable  # the same for layers that are laid out alike; None if no healthy layer can be so


@dataclass(frozen=True)
class Suspects:
    """What a port's culprits are corrected by."""

    weights: Sequence[Suspect] = ()
    hoisted: Collection[str] = ()  # parameters that were compared at the call of a module around their own
    routed: Collection[str] = ()  # modules that choose experts where neither run shows the choice

    def doubt(self, first: Culprit, unit: float) -> str | None:
        """A gap to report in the place of all culprits, if rounding may have caused the first."""
        is_vague = first.phase == "forward" and first.cause in _VAGUE and first.error < LEFTOVERS
        if first.module not in self.routed or not is_vague or unit <= UNITS["float32"]:
            return None
        return (
            f"The result of {first.module} differs by {first.error:.0%}, but rounding may have sent some tokens to "
            "other experts. Record both runs with `--task tensor`."
        )

    def correct(self, culprits: Sequence[Culprit]) -> list[Culprit]:
        blamed = {culprit.module for culprit in culprits if culprit.phase == "forward"}
        healthy: set[Hashable] = set()
        by_scope: dict[str, Suspect] = {}
        for suspect in self.weights:
            if suspect.scope not in blamed:
                healthy.add(suspect.habit)
            elif suspect.habit is None or suspect.habit not in healthy:
                by_scope.setdefault(suspect.scope, suspect)
        return [self._corrected(culprit, by_scope.get(culprit.module)) for culprit in culprits]

    def _corrected(self, culprit: Culprit, suspect: Suspect | None) -> Culprit:
        name = culprit.parameter and whole_name(culprit.parameter)
        if name in self.hoisted and culprit.cause == "weight":
            return replace(culprit, module=str(name).rpartition(".")[0], parameter=name)
        if suspect is None or culprit.phase != "forward" or culprit.cause not in _VAGUE:
            return replace(culprit, parameter=name)
        call, detail = suspect.call, f"{suspect.detail}, and the result of {suspect.scope or 'the model'} differs."
        place = replace(culprit, name=call.name, module=call.module, op=call.op, source=call.source, code=call.code)
        return replace(place, cause=suspect.cause, detail=detail, parameter=suspect.weight.name)


def find_suspects(trees: Trees, links: Sequence[Link], partners: Partners, new: Collection[Link]) -> list[Suspect]:
    """In the target's order. Statistics are held against each other only for `new` links, before updates moved them."""
    order = {weight: place for tree in trees for place, weight in enumerate(tree.weights)}

    def suspect(link: Link, cause: str, detail: str, habit: Hashable, is_own: bool = False) -> Suspect:
        weight = link.of(0)
        around = [path for path in trees[0].around(weight.module) if path in partners.pairs]
        is_leaf = link.cut is None or len(link.cut.whole) == 2
        skip = not is_own and is_leaf and around[:1] == [weight.module] and not trees[0].children[weight.module]
        scope = around[min(skip, len(around) - 1)] if around else ""
        return Suspect(scope, weight, trees[0].calls[weight.module][0], cause, detail, habit)

    wholes: dict[Weight, list[Link]] = defaultdict(list)
    siblings: dict[str, list[Link]] = defaultdict(list)
    for link in sorted(links, key=lambda link: order[link.of(0)]):
        if link.cut and link.whole.is_matrix:
            wholes[link.whole].append(link)
        elif link.cut is None and link.part.path == "weight":
            siblings[suspect(link, "", "", None).scope].append(link)
    found = []
    usual: dict[str, Hashable] = {}  # the layout of the first whole of each kind
    for whole, parts in wholes.items():
        parts.sort(key=lambda link: (numbers_in(link.part.place), order[link.part]))
        cuts = [link.cut for link in parts if link.cut]
        if not is_measurable(parts[0]):
            is_comparable = parts[0] in new and not len(unused_rows(cuts)) and all(each.part.is_seen for each in parts)
            if (
                is_comparable
                and whole.is_seen
                and not have_equal_statistics(whole.content, [p.part.content for p in parts])
            ):
                detail = f"The statistics of {whole.name} are not those of {_listed(parts)}"
                found.append(suspect(parts[0], "weight", detail, None))
            continue
        stored = sorted(parts, key=lambda link: link.cut.rows[0] if link.cut else 0)
        kinds = dict.fromkeys(kind_of(link.part.place) for link in stored)
        habit = kind_of(whole.place), *kinds, all(cut.is_range for cut in cuts)
        is_usual = usual.setdefault(kind_of(whole.place), habit) == habit
        if stored != parts or not is_usual:
            first = next((a for a, b in zip(parts, stored, strict=True) if a is not b), parts[0])
            others = f"the {_SIDES[1 - first.side]} runs {_listed(parts)}" if stored != parts else "other layers differ"
            found.append(suspect(first, "order", f"{whole.name} holds {_listed(stored)}, where {others}", habit))
        elif not all(cut.is_range for cut in cuts) and len(whole.shape) == 2:
            how = "interleaved" if len(parts) > 1 else "in another order"
            found.append(suspect(parts[0], "order", f"{whole.name} holds the rows of {_listed(parts)} {how}", habit))
        elif len(parts) == 1 and cuts[0].whole == cuts[0].part and _is_one_class(trees, parts[0]):
            detail = f"{parts[0].of(0).name} is the transpose of the reference's"
            found.append(suspect(parts[0], "weight", detail, habit, is_own=True))
    exchanged = (each for mine in siblings.values() for each in _exchanged(mine, order))
    found += [suspect(link, "order", detail, habit) for link, detail, habit in exchanged]
    return sorted(found, key=lambda each: order[each.weight])


def _exchanged(links: list[Link], order: dict[Weight, int]) -> Iterator[tuple[Link, str, Hashable]]:
    """The first of a module's children that holds the weight of one which the reference runs at another time."""
    by_size: dict[int, list[Link]] = defaultdict(list)
    for link in links:
        by_size[link.part.content.size].append(link)
    for mine in by_size.values():
        theirs = sorted(mine, key=lambda link: order[link.of(1)])
        for a, b in zip(mine, theirs, strict=True):
            if a is not b and kind_of(a.of(1).place) != kind_of(b.of(1).place):
                detail = f"{a.of(0).name} is the reference's {a.of(1).name}, in the place of its {b.of(1).name}"
                yield a, detail, (kind_of(a.of(0).place), kind_of(a.of(1).place))
                break


def _is_one_class(trees: Trees, link: Link) -> bool:
    return len({tree.calls[link.of(side).module][0].op for side, tree in enumerate(trees)}) == 1


def _listed(links: Sequence[Link]) -> str:
    """The parts' modules, without what their paths have in common."""
    paths = [link.part.place.removesuffix(".weight").split(".") for link in links]
    start = next((n for n, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), len(paths[0]) - 1)
    return ", ".join(".".join(path[start:]) for path in paths[:_MOST_NAMED]) + " and more" * (len(paths) > _MOST_NAMED)
