"""Turns a graph and its tapped nodes into the list of records that each run of it gives."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from npu_probe.recording.shims.internals import OpOverload
from npu_probe.recording.sources.compiled.outline import Line, Outline, Scope, common_scope, form_of, stamp_of
from npu_probe.recording.sources.op_facts import OpFacts, facts_of
from npu_probe.recording.values.arguments import is_plain, to_json
from npu_probe.storage.format import REGION

Ports = list[tuple[str, int]]  # argument path, and the node's index in its graph


@dataclass
class Entry:
    """One operator, or the region of untapped ones that leads to a tap."""

    op: str
    scope: Scope
    line: Line | None
    position: int  # in the order of the source, which a compiler need not keep
    flags: tuple[str, ...] = ()
    inputs: Ports = field(default_factory=list)
    outputs: Ports = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)


class Tap(NamedTuple):
    entry: int
    viewed: int | None  # the node whose memory this one shows


def producer_of(node: fx.Node) -> fx.Node:
    """An operator with several results hands them on through `getitem` nodes."""
    source = node.args[0] if node.target is operator.getitem else node
    return source if isinstance(source, fx.Node) and form_of(source) is None else node


def facts(node: fx.Node) -> OpFacts | None:
    target = producer_of(node).target
    return facts_of(target) if isinstance(target, OpOverload) else None


def holds_data(node: fx.Node) -> bool:
    """Not so for `empty`, scratch space, and the result of a collective that nothing has waited for."""
    known = facts(node)
    if form_of(node) is None or known is None:
        return form_of(node) is not None
    in_transit = "c10d" in known.name and "wait_tensor" not in known.name
    scratch = producer_of(node) is not node and node.args[1] in known.undefined_results
    return not (known.allocates or in_transit or scratch)


class Plan:
    def __init__(self, outline: Outline, graph: fx.Graph, tapped: Iterable[fx.Node], is_backward: bool) -> None:
        nodes = list(graph.nodes)
        self.is_backward = is_backward
        self.intrusive = False
        self.entries: list[Entry] = []
        self.taps: dict[int, Tap] = {}
        self.indices = {node: index for index, node in enumerate(nodes)}
        self.arguments = [self.indices[node] for node in nodes if node.op == "placeholder"]
        results = nodes[-1].args[0]
        results = results if isinstance(results, list | tuple) else [results]
        self.results = [self.indices[each] if isinstance(each, fx.Node) else None for each in results]
        self.values = {} if is_backward else self._find_values(outline, nodes)
        self._outline = outline
        self._positions: dict[fx.Node, int] = {}
        self._frontiers: dict[fx.Node, dict[int, None]] = {}  # the nearest measured nodes upstream
        self._claimed: set[fx.Node] = set()
        self._unstamped: dict[fx.Node, Scope] = {}
        self._entry_of: dict[fx.Node, int] = {}
        measured = {*tapped, *(each for each in results if isinstance(each, fx.Node))}
        for node in nodes[:-1]:
            self._add(node, node in measured and holds_data(node))

    def _find_values(self, outline: Outline, nodes: list[fx.Node]) -> dict[int, int]:
        """For each node of Dynamo's graph, the node made from it that has its form and hands its value on."""
        alike = [
            (stamp, node)
            for node in nodes
            if (stamp := stamp_of(node)) is not None and node.op != "placeholder"
            if form_of(node) is not None and form_of(node) == outline.spots[stamp].form
        ]
        stamps = {self.indices[node]: stamp for stamp, node in alike}
        # The user's results come before those that are only saved for backward.
        values = {stamps[index]: index for index in reversed(self.results) if index is not None and index in stamps}
        for stamp, node in alike:
            if any(user.op != "output" and stamp_of(user) != stamp for user in node.users):
                values[stamp] = self.indices[node]
        return values

    def _add(self, node: fx.Node, is_tapped: bool) -> None:
        index, given = self.indices[node], node.all_input_nodes
        is_argument = node.op == "placeholder"
        own = 0 if is_argument else stamp_of(node) or 0
        self._positions[node] = max([own, *(self._positions[each] for each in given)])
        self._frontiers[node] = {found: None for each in given for found in self._frontiers[each]}
        if is_tapped and not is_argument:
            source = producer_of(node)
            if source not in self._entry_of:
                self._entry_of[source] = len(self.entries)
                self.entries.append(self._entry(source))
            entry = self.entries[self._entry_of[source]]
            entry.outputs.append(("output" if source is node else f"output.{node.args[1]}", index))
            known = facts(node)
            is_view = known is not None and known.is_view and entry.op != REGION and bool(entry.inputs)
            self.taps[index] = Tap(self._entry_of[source], entry.inputs[0][1] if is_view else None)
        if is_tapped or is_argument:
            self._frontiers[node] = {index: None} if form_of(node) is not None else {}
            self._claimed.add(node)
        elif isinstance(node.meta.get("val"), torch.SymInt):
            self._frontiers[node] = {}
            self._claimed.add(node)

    def _entry(self, node: fx.Node) -> Entry:
        stamp, known = stamp_of(node), facts(node)
        line = None if stamp is None else self._outline.spots[stamp].line
        entry = Entry(REGION, self._scope(node), line, self._positions[node])
        if self.is_backward and node.meta.get("partitioner_tag") == "is_forward":
            entry.flags += ("recomputed",)
        tensors = [each for each in node.all_input_nodes if form_of(each) is not None]
        if known is not None and all(self.indices[each] in self._frontiers[each] for each in tensors):
            entry.op = known.name
            entry.flags += ("random",) * ("random" in known.flags)
            for name, argument in (*zip(known.argument_names, node.args, strict=False), *node.kwargs.items()):
                self._describe(entry, name, argument)
            return entry
        region = self._claim(node)
        entry.scope = common_scope([self._scope(each) for each in region])
        entry.inputs = [(f"input.{n}", index) for n, index in enumerate(self._frontiers[node])]
        operators = [found for each in region if (found := facts(each)) is not None]
        entry.flags += ("random",) * any("random" in each.flags or "inductor_rand" in each.name for each in operators)
        entry.arguments["operators"] = to_json(list(dict.fromkeys(each.name for each in operators)))
        return entry

    def _describe(self, entry: Entry, path: str, argument: Any) -> None:
        if isinstance(argument, fx.Node):
            if form_of(argument) is not None:
                entry.inputs.append((path, self.indices[argument]))
        elif isinstance(argument, list | tuple) and not is_plain(argument):
            for index, member in enumerate(argument):
                if isinstance(member, fx.Node):
                    self._describe(entry, f"{path}.{index}", member)
        else:
            entry.arguments[path] = to_json(argument)

    def _claim(self, node: fx.Node) -> list[fx.Node]:
        """The untapped nodes behind one. Those that an earlier tap has vouched for are not counted again."""
        region, unvisited = [], [node]
        while unvisited:
            each = unvisited.pop()
            if each not in self._claimed:
                self._claimed.add(each)
                region.append(each)
                unvisited += each.all_input_nodes
        return sorted(region, key=self.indices.__getitem__)

    def _scope(self, node: fx.Node) -> Scope:
        """A node that a compiler added without a stamp belongs to the module that holds its neighbours."""
        if (stamp := stamp_of(node)) is not None:
            return self._outline.spots[stamp].scope
        if node not in self._unstamped:
            group, scopes, unvisited = {node}, [], [node]
            while unvisited:
                each = unvisited.pop()
                for other in {*each.all_input_nodes, *each.users} - group:
                    if other.op in ("placeholder", "output"):
                        continue
                    if stamp_of(other) is None:
                        group.add(other)
                        unvisited.append(other)
                    else:
                        scopes.append(self._scope(other))
            self._unstamped |= dict.fromkeys(group, common_scope(scopes))
        return self._unstamped[node]
