"""Follows a leader that is another implementation of the model, at the modules that hold the same weights.

Which of their values are the same quantity is not known beforehand, so one is taken only if it is near the follower's
own. The judge cannot tell that from the dumps alone, so each call lists what it took.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from npu_probe.layouts.copies import copy_of
from npu_probe.layouts.derived import Derived
from npu_probe.layouts.ports.cuts import Cutter, channel_axis, joined_results, joined_weights, unused_rows
from npu_probe.layouts.ports.forms import Forms
from npu_probe.layouts.ports.links import link_by_content
from npu_probe.layouts.ports.search import are_equal
from npu_probe.layouts.ports.tree import Tree, activations, has_residual
from npu_probe.layouts.ports.weights import Link, Weight
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.recording.following import swaps
from npu_probe.recording.following.edges import Crossed, FollowedCall
from npu_probe.recording.following.follower import Follower
from npu_probe.recording.following.tokens import TokenLeader
from npu_probe.recording.naming import innermost, positional_names
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.values.arguments import Tensors
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value

_NEAR = 0.25  # the relative error up to which two values are taken for one quantity
_Find = Callable[[str], Record | None]
_Change = Callable[[Content], Content]


class Port:
    """The links between the follower's weights and the leader's. It has none if the two are twins."""

    def __init__(self, recorder: Recorder, follower: Follower) -> None:
        self.is_active = False
        self._recorder, self._follower = recorder, follower
        self._models: set[str] = set()
        self._links: dict[str, list[Link]] = defaultdict(list)  # by the follower's module

    def meet(self, model: nn.Module, path: str) -> None:
        """Call it before a step's first call of a model, and before its weights are taken."""
        leader = self._follower.leader()
        if path not in self._models and leader.weights:
            self._models.add(path)
            with internals.unobserved():
                links = self._link(innermost(model), Tree(leader.records))
            self.is_active |= bool(links)
            for link in links:
                self._links[link.of(0).module].append(link)
        if self.is_active and not leader.is_of_port:
            leader.is_of_port = True
            leader.weights = self._weights(Tree(leader.records))
            leader.updates.clear()  # each run keeps to its own
        if self.is_active:
            self._follower.mark(fmt.TOOK, None)

    def _link(self, model: nn.Module, tree: Tree) -> list[Link]:
        members = {
            named.path: (named, module)
            for module in model.modules()
            if (named := self._recorder.names.find(module, None)) is not None
        }
        theirs = [weight for weight in tree.weights if weight.is_seen and weight.content.saved]
        if not theirs:
            return []
        mine = [
            Weight(path, name, f"{path}.{name}".lstrip("."), _content_of(tensor, theirs[0].content))
            for path, (_, module) in members.items()
            for name, tensor in internals.own_tensors(module)[0].items()
            if tensor is not None and swaps.is_plain(tensor) and not nn.parameter.is_lazy(tensor)
        ]
        others = {
            path for path, (named, _) in members.items() if path in tree.calls and tree.calls[path][0].op != named.op
        }
        names = [{weight.place for weight in side} for side in (mine, theirs)]
        if not (others or (names[0] - names[1] and names[1] - names[0])):
            return []
        links = link_by_content(mine, theirs)
        is_port = any(
            link.cut or (link.part.place != link.whole.place and are_equal(link.part.content, link.whole.content))
            for link in links
        )
        is_port |= any(
            has_residual(tree.calls[path][0]) != ("residual" in positional_names(members[path][1].forward))
            for path in others
        )
        return links if is_port else []

    def _weights(self, tree: Tree) -> dict[str, Value]:
        """The leader's weights of this step, by the follower's names and in its shapes."""
        theirs, cutter = {weight.key: weight.content for weight in tree.weights if weight.is_seen}, Cutter()
        found: dict[str, Value] = {}
        for links in self._links.values():
            for own in {link.of(0) for link in links}:
                parts = [(theirs.get(link.of(1).key), link) for link in links if link.of(0) is own]
                known = [(content, link.cut) for content, link in parts if content and content.saved and link.cut]
                content, link = parts[0]
                if link.cut and link.side:
                    content = cutter.of_weight(*known[0]) if known else None
                elif link.cut:
                    is_whole = len(known) == len(parts) and not len(unused_rows([cut for _, cut in known]))
                    content = joined_weights(known) if is_whole else None
                found |= {own.name: Value(own.path, content, "parameter", False)} if content else {}
        return found

    def call(self, module: nn.Module, path: str, crossed: Crossed, find: _Find) -> "PortedCall | None":
        """For the call that is about to be made, if `find` gives the leader's for each module that it stands for."""
        if isinstance(self._follower.leader(), TokenLeader):
            self._follower.say(
                "port", "The followed run is a port with its tokens in other calls, and was not followed."
            )
            return None
        own = self._links.get(path, [])
        links = [link for link in own if link.part.is_matrix] or own[:1]
        modules = list(dict.fromkeys(link.of(1).module for link in links))
        is_plain = len(modules) == 1 and all(link.cut is None for link in links)
        is_cut = len(modules) == len(links) and all(link.cut for link in links)
        calls = list(filter(None, map(find, modules)))
        if not (links and (is_plain or is_cut)) or len(calls) < len(modules):
            return None
        if not all(_has_edges(link, module, call) for link, call in zip(links, calls, strict=False)):
            return None
        return PortedCall(self._recorder, self._follower, crossed, calls, links)


def _has_edges(link: Link, module: nn.Module, theirs: Record) -> bool:
    """Whether the two modules compute the same with this weight, and neither holds it among others for more."""
    cut, results = link.cut, _real_values(theirs.outputs, True)
    if "." in link.of(1).path or not results:
        return False
    if cut is None or cut.is_all:
        return True
    if link.side:
        return channel_axis(results[0], cut) is not None
    return len(cut.whole) != 3 and next(module.children(), None) is None


class PortedCall(FollowedCall):
    """One call of the follower, beside the leader's call of the same module, of its whole, or of its parts."""

    def __init__(
        self, recorder: Recorder, follower: Follower, crossed: Crossed, calls: Sequence[Record], links: Sequence[Link]
    ) -> None:
        blank = copy_of(calls[0])
        blank.inputs, blank.outputs = [], []
        super().__init__(recorder, follower, crossed, blank)
        self._calls, self._links, self._forms = calls, links, Forms()
        self._has_residual = False
        self._gradients: list[str] = []

    def choose_inputs(self, given: Tensors) -> None:
        """Two terms of a sum cannot be taken from the sum."""
        mine, theirs = _real(given), _real_values(self._calls[0].inputs, False)
        if not (mine and theirs):
            return
        terms = [value for value in theirs if value.line.shape == theirs[0].line.shape]
        own_terms = sum(tensor.shape == mine[0][1].shape for _, tensor in mine)
        self._has_residual = (own_terms, len(terms)) == (2, 1)
        if (own_terms, len(terms)) == (1, 2) and all(term.saved for term in terms):
            self._offer(self._inputs, *mine[0], self._forms.summed(terms, terms[0]))
        elif own_terms == len(terms):
            for own, content in zip(mine[:own_terms], terms, strict=True):
                self._offer(self._inputs, *own, content)

    def choose_results(self, results: Tensors) -> list[Record]:
        """Returns backward records with the gradients to take, one for each pass."""
        mine, theirs = _real(results), [_real_values(call.outputs, True) for call in self._calls]
        if not (mine and all(theirs)):
            return []
        path, own = mine[0]
        if len(mine) == len(theirs[0]) == 2 and len(theirs) == 1:
            self._offer(self._outputs, *mine[1], theirs[0][1])
        elif len(mine) == 2 and self._has_residual:
            self._offer(self._outputs, *mine[1], _real_values(self._calls[0].inputs, False)[0])
        result = self._as_own([each[0] for each in theirs], own)
        change = None if result is None else self._offer(self._outputs, path, own, result)
        if change is None:
            return []
        backward = []
        paths = [activations(call.outputs, True)[0].path for call in self._calls]
        for records in zip(*map(self._follower.leader().backward_of, self._calls), strict=False):
            arriving = [v.content for r, p in zip(records, paths, strict=True) for v in r.inputs if v.path == p]
            gradient = self._as_own(arriving, own) if len(arriving) == len(records) else None
            if gradient is None or gradient.size != own.numel():
                return []
            backward.append(copy_of(records[0]))
            backward[-1].inputs, backward[-1].outputs = [Value(path, change(gradient), "gradient", False)], []
        self._gradients = [path] * len(backward)
        return backward

    def took(self) -> dict[str, list[str]]:
        """The paths of what it takes. That of a gradient is there once for each pass."""
        return {"inputs": list(self._inputs), "results": list(self._outputs), "gradients": self._gradients}

    def _as_own(self, contents: list[Content], own: torch.Tensor) -> Content | None:
        """The leader's results or gradients, cut or joined as the weights are."""
        link, cuts = self._links[0], [link.cut for link in self._links if link.cut]
        if not all(content.saved for content in contents):
            return None
        if link.cut is None or (len(cuts) == 1 and link.cut.is_all and link.cut.is_range):
            return contents[0]
        whole = contents[0] if link.side else _content_of(own, contents[0])
        if channel_axis(whole, link.cut) is None:
            return contents[0] if len(contents) == 1 else None
        if link.side:
            return Cutter().of_result(whole, link.cut)
        rows = own.numel() // link.cut.all_rows
        fits = all(content.size == rows * len(cut.rows) for content, cut in zip(contents, cuts, strict=True))
        return (
            joined_results(list(zip(contents, cuts, strict=True)), whole)
            if fits and not len(unused_rows(cuts))
            else None
        )

    def _offer(self, taken: dict[str, Value], path: str, own: torch.Tensor, content: Content) -> _Change | None:
        """Takes it if it is near, in one of its forms. Returns what gives that form."""
        if not content.saved or content.size != own.numel():
            return None
        changes: list[_Change] = [functools.partial(self._forms.reshaped, shape=tuple(own.shape))]
        if len(content.line.shape) > 2:
            changes.append(lambda each: changes[0](self._forms.swapped(each)))
        for change in changes:
            value = Value(path, change(content), "activation", False)
            if swaps.fits(value, own) and _is_near(value, own):
                taken[path] = value
                return change
        return None


def _real(tensors: Tensors) -> Tensors:
    """Each once."""
    first = {id(tensor): (path, tensor) for path, tensor in reversed(tensors) if tensor.is_floating_point()}
    return [each for each in tensors if id(each[1]) in first and first[id(each[1])][0] == each[0]]


def _real_values(values: Sequence[Value], are_results: bool) -> list[Content]:
    return [value.content for value in activations(values, are_results) if not is_discrete(value.dtype)]


def _is_near(value: Value, own: torch.Tensor) -> bool:
    with internals.unobserved():
        theirs: Any = value.tensor()
        a, b = own.detach().cpu().double(), theirs.double()
        return bool(torch.dist(a, b) < _NEAR * min(a.norm(), b.norm()))


def _content_of(tensor: torch.Tensor, other: Content) -> Content:
    """A live tensor as a recorded value, which reads it only when asked."""

    def read() -> Any:
        with internals.unobserved():
            flat = tensor.detach().cpu().contiguous().view(-1)
            return flat.view(torch.uint8).numpy().view(f"V{flat.itemsize}")

    line = fmt.ValueLine(0, tuple(tensor.shape), swaps.dtype_name(tensor), "cpu")
    return Derived(Content(line, other.store), line.shape, read)
