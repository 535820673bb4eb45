"""Decides where a graph is tapped, from what the inner backend does with it.

| The backend                | Taps                                                                      |
| runs the graph as it is    | every node, through an interpreter                                        |
| hands it to inductor       | what is in memory anyway, through an operator added after the last rewrite |
| does anything else         | none: it gets the graph untouched, and only the boundary is read          |
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from npu_probe.recording.shims import compiler
from npu_probe.recording.sources.compiled.execution import Execution, GraphRun
from npu_probe.recording.sources.compiled.outline import Outline
from npu_probe.recording.sources.compiled.plan import Plan, facts, holds_data, producer_of

# Inductor leaves these to library kernels, so their operands and results are in memory with or without a tap.
_LIBRARY_KERNELS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_ATTENTION_KERNELS = "_scaled_dot_product"
_RESHAPES = ("view", "reshape", "_unsafe_view")

_BOUNDARY_NOTE = "The inner backend cannot hold taps, so compiled graphs are recorded at their boundary only."
_FUSED_NOTE = "Fused operators have no records of their own. Each stretch between two taps is one `compiled.region`."
_INTRUSIVE_NOTE = "The dump is intrusive: taps='all' changes how inductor fuses operators, and so may change the bits."


class _Running(threading.local):
    run: GraphRun | None = None


_running = _Running()


def _receive(tensor: torch.Tensor, index: int) -> None:
    if _running.run is not None:
        _running.run.take(index, tensor)


class _TappingInterpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, plan: Plan) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # the user's errors keep their messages
        self._plan = plan

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if (index := self._plan.indices[n]) in self._plan.taps:
            _receive(result, index)
        return result


class Tapper:
    """Wraps the compilers of one Dynamo graph."""

    def __init__(self, outline: Outline, every_node: bool) -> None:
        self.saw_aten_graph = False
        self._outline = outline
        self._every_node = every_node

    def wrap(self, inner: compiler.Compiler, is_backward: bool) -> compiler.Compiler:
        self.saw_aten_graph = True
        return lambda graph, inputs: self._compile(inner, graph, inputs, is_backward)

    def at_boundary(self, graph: fx.GraphModule, compiled: Any) -> Callable[[list[Any]], Any]:
        return _recorded(compiled, Plan(self._outline, graph.graph, (), is_backward=False), _BOUNDARY_NOTE)

    def _compile(self, inner: compiler.Compiler, graph: fx.GraphModule, inputs: list[Any], is_backward: bool) -> Any:
        plan = Plan(self._outline, graph.graph, (), is_backward)
        note: str | None = _BOUNDARY_NOTE

        def add_taps(lowered: fx.Graph) -> None:
            nonlocal plan, note
            unable = compiler.inductor_cannot_call_python() or (
                compiler.inductor_fuses_matmuls() and not self._every_node
            )
            if lowered.owning_module is graph and not unable:
                places = {node: node for node in lowered.nodes} if self._every_node else _in_memory(lowered)
                plan = Plan(self._outline, lowered, places, is_backward)
                plan.intrusive, note = self._every_node, _INTRUSIVE_NOTE if self._every_node else _FUSED_NOTE
                _insert_taps(lowered, plan, places)

        with compiler.last_inductor_pass(add_taps):
            compiled = inner(graph, inputs)
        plain = compiler.graph_run_by(compiled)
        if plain is None:
            return _recorded(compiled, plan, note)
        plan = Plan(self._outline, plain.graph, plain.graph.nodes, is_backward)
        tapped = compiler.declare_boxed(lambda arguments: _TappingInterpreter(plain, plan).boxed_run(arguments))
        return _recorded(compiled, plan, None, tapped)


def _recorded(compiled: Any, plan: Plan, note: str | None, tapped: Any = None) -> Callable[[list[Any]], Any]:
    plain, observed = compiler.boxed(compiled), compiler.boxed(tapped or compiled)

    def run(arguments: list[Any]) -> Any:
        execution = Execution.of_backward() if plan.is_backward else Execution.current()
        recording = execution.begin_graph(plan, arguments, note) if execution else None
        outer, _running.run = _running.run, recording
        try:
            if recording is None:
                return plain(arguments)
            with recording:
                results = observed(arguments)
                recording.take_results(results)
            return results
        finally:
            _running.run = outer

    return compiler.declare_boxed(run)


def _name(node: fx.Node) -> str:
    known = facts(node)
    return known.name.split(".")[1] if known is not None and known.name.startswith("aten.") else ""


def _in_memory(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The nodes that a tap does not force into memory, each with the node after which it is there."""
    places: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        name = _name(node)
        if name in _LIBRARY_KERNELS or name.startswith(_ATTENTION_KERNELS):
            for operand in producer_of(node).all_input_nodes:
                for each in _viewed_chain(operand):
                    places.setdefault(each, node)
            places[node] = node
        elif name in _RESHAPES and node.all_input_nodes[0] in places:
            places[node] = node
    return places


def _viewed_chain(node: fx.Node) -> list[fx.Node]:
    """An operand, after the nodes whose elements it shows: through reshapes, or through any view of an argument."""
    chain = [node]
    while (known := facts(chain[0])) is not None and known.is_view:
        source = producer_of(chain[0]).all_input_nodes[0]
        if _name(chain[0]) not in _RESHAPES and source.op != "placeholder":
            break
        chain.insert(0, source)
    return chain


def _insert_taps(graph: fx.Graph, plan: Plan, places: dict[fx.Node, fx.Node]) -> None:
    tap = compiler.define_tap(_receive)
    for node, place in reversed(places.items()):  # each goes in ahead of those that were added before
        if plan.indices[node] in plan.taps and holds_data(node):
            with graph.inserting_after(place):
                graph.call_function(tap, (node, plan.indices[node])).meta["val"] = None
