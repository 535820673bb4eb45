"""Gives linked weights one name and one shape in both runs, and so their gradients and updates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from npu_probe.layouts.derived import summarised
from npu_probe.layouts.ports.cuts import Cut, Cutter, unused_rows
from npu_probe.layouts.ports.weights import Link, Weight
from npu_probe.storage.records import Content, Value
from npu_probe.summary.model import Summary

_GRADIENT = ".grad"


def is_measurable(link: Link) -> bool:
    """A summary cannot be cut."""
    return link.cut is None or link.whole.content.saved


def whole_name(name: str) -> str:
    """The parameter of which this names some rows."""
    return name.rpartition("[")[0] if name.endswith("]") else name


def _rows(cut: Cut | None) -> str:
    return "" if cut is None or cut.is_all else f"[{cut.rows[0]}:{cut.rows[-1] + 1}]"


class Parameters:
    """The names are the target's. A part of one of its weights is named by its rows, as `qkv.weight[0:64]`."""

    def __init__(self, links: Sequence[Link], weights: Sequence[Sequence[Weight]], cutter: Cutter) -> None:
        self.unmeasured: dict[str, None] = {}  # those with a gradient or an update that could not be cut
        self.renamed: dict[str, str] = {}  # for the reference's
        self._cutter = cutter
        self._links: dict[tuple[int, str], list[Link]] = defaultdict(list)  # by side and name
        self._unused: dict[tuple[int, str], Cut] = {}
        seen = set[tuple[int, str, str]]()
        for link in links:
            keys = {(side, link.of(side).name, _rows(link.cut) * (side == link.side)) for side in (0, 1)}
            for _, name, rows in (key for key in keys if key[0] == 1):
                self.renamed.setdefault(name + rows, self.name(link))
            if seen.isdisjoint(keys):  # a tied weight has a link for each use
                seen |= keys
                for side in (0, 1):
                    self._links[side, link.of(side).name].append(link)
        for (side, name), own in self._links.items():
            cuts = [link.cut for link in own if link.cut and link.side == side and is_measurable(link)]
            if cuts and len(rows_ := unused_rows(cuts)):
                shape = len(rows_), cuts[0].width
                self._unused[side, name] = Cut(cuts[0].whole, shape, rows_, cuts[0].transposes_whole)
        self._unsaved = [
            {w.name for w in own if not w.content.saved and (side, w.name) not in self._links}
            for side, own in enumerate(weights)
        ]
        names = {weight.name for weight in weights[0]}
        self._lone = {w.name: f"{w.name} (reference)" for w in weights[1] if w.name in names}
        self.renamed = self._lone | self.renamed

    def name(self, link: Link) -> str:
        return link.of(0).name + _rows(link.cut) * (link.side == 0)

    def content(self, link: Link, side: int, content: Content) -> Content:
        """What this side has of the link, in a weight or in its gradient."""
        if link.cut is None or side != link.side:
            return content
        part = self._part(content, link.cut)
        part.line.name = content.line.name and content.line.name + _rows(link.cut)
        return part

    def _part(self, content: Content, cut: Cut) -> Content:
        if content.saved and content.line.shape == cut.whole:
            return self._cutter.of_weight(content, cut)
        return summarised(content, cut.part, Summary())

    def by_name(self, side: int, values: Sequence[Value]) -> Iterator[Value]:
        """For values whose paths are names of parameters, or those with `.grad`."""
        for value in values:
            name = value.path.removesuffix(_GRADIENT)
            ending = value.path[len(name) :]
            links = self._links.get((side, name), [])
            if not links and name in self._unsaved[side] and self._unsaved[1 - side]:
                self.unmeasured[name] = None  # tensors might have shown it to be a part of one of those
            elif not links:
                yield Value(self._lone.get(name, name) + ending if side else value.path, *_rest(value))
            for link in links:
                if is_measurable(link):
                    yield Value(self.name(link) + ending, self.content(link, side, value.content), *_rest(value)[1:])
                else:
                    self.unmeasured[link.of(0).name] = None
            if (cut := self._unused.get((side, name))) is not None:
                yield Value(f"{name}[unused]{ending}", self._part(value.content, cut), *_rest(value)[1:])


def _rest(value: Value) -> tuple[Content, str, bool]:
    return value.content, value.role, value.written
