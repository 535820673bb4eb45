"""What Dynamo's graph says about the model: the module calls in it, and the values that cross their edges.

Each node gets a stamp, which torch hands down to the ATen nodes made from it, in forward and in backward.
"""

import gc
import operator
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from npu_probe.recording.call_sites import is_users_file
from npu_probe.recording.shims import compiler
from npu_probe.recording.shims.internals import OpOverload
from npu_probe.recording.sources.op_facts import facts_of

Scope = tuple[int, ...]  # the module calls around a node, outermost first, as indices of `Outline.calls`
Line = tuple[str, int]

_STAMP = "npu_probe"
_STACK_LINE = re.compile(r'File "(.+)", line (\d+)')
_WRITERS = {operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv}
_NOT_WRITERS = {operator.and_, operator.or_, operator.not_, operator.is_}  # though their names end in an underscore


class Spot(NamedTuple):
    """A node of Dynamo's graph."""

    scope: Scope
    line: Line | None
    form: tuple[tuple[int, ...], torch.dtype] | None


@dataclass
class ModuleCall:
    scope: Scope  # ends with this call. The call with an empty scope stands for the whole graph
    line: Line | None = None
    module: "weakref.ref[nn.Module] | None" = None
    address: tuple[str, str] | None = None  # a local variable of the compiled function, and a path below it
    inputs: dict[int, None] = field(default_factory=dict)  # stamps
    outputs: dict[int, None] = field(default_factory=dict)
    last: int = 0

    def find(self, variables: Mapping[str, Any]) -> nn.Module | None:
        """Dynamo runs one graph for all modules that look alike, so the module may be another at each call."""
        module = variables.get(self.address[0]) if self.address else None
        if self.address and isinstance(module, nn.Module):
            return module.get_submodule(self.address[1])
        return self.module() if self.module else None


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def form_of(node: fx.Node) -> tuple[tuple[int, ...], torch.dtype] | None:
    """Shape and dtype. A symbolic size is -1: looking at it would add a guard."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor):
        return None
    return tuple(size if type(size) is int else -1 for size in example.shape), example.dtype


def stamp_of(node: fx.Node) -> int | None:
    stamp: int | None = (node.meta.get("custom") or {}).get(_STAMP)
    return stamp


def common_scope(scopes: list[Scope]) -> Scope:
    first, last = min(scopes, default=()), max(scopes, default=())
    return first[: next((n for n, call in enumerate(first) if call != last[n]), len(first))]


class Outline:
    def __init__(self, graph: fx.GraphModule) -> None:
        self.code, variables = compiler.frame_being_compiled()
        self.reaches_return = not compiler.ends_at_graph_break(graph)
        self.spots: list[Spot] = []
        self.calls = [ModuleCall(())]
        self._keys: dict[tuple[Scope, str, str], int] = {}
        self._latest: dict[fx.Node, int] = {}  # the stamp of what a node's tensor holds by now
        self._sharers: dict[int, list[fx.Node]] = {}  # by storage
        self._written: set[int] = set()  # storages
        self._walk(graph, ())
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.arguments = [stamp_of(node) for node in placeholders]
        self.argument_paths = [compiler.argument_path(node) for node in placeholders]
        self.writes_argument = [_storage_of(node) in self._written for node in placeholders]  # as far as the graph says
        self._find_modules(variables)
        self._latest.clear()
        self._sharers.clear()

    def _walk(self, graph: fx.GraphModule, around: Scope) -> None:
        for node in graph.graph.nodes:
            lines = [(file, int(number)) for file, number in _STACK_LINE.findall(node.stack_trace or "")]
            lines = [line for line in lines if is_users_file(line[0])]
            scope = around if node.op in ("placeholder", "output") else self._scope(node, lines) or around
            for given in node.all_input_nodes:
                if given.op == "get_attr" and isinstance(body := getattr(graph, given.name, None), fx.GraphModule):
                    self._walk(body, scope)  # of a checkpoint or another higher-order operator
                elif form_of(given) is not None:
                    self._cross(self._latest[given], scope, leaves=node.op == "output" and not around)
            stamp = self._latest[node] = len(self.spots)
            self.spots.append(Spot(scope, lines[-1] if lines else None, form_of(node)))
            node.meta["custom"] = {**node.meta.get("custom", {}), _STAMP: stamp}
            for index in (0, *scope):
                self.calls[index].last = stamp
            if node.op == "placeholder" and not around and form_of(node) is not None:
                self.calls[0].inputs[stamp] = None
            self._follow_aliases(node, stamp)

    def _scope(self, node: fx.Node, lines: list[Line]) -> Scope:
        scope: Scope = ()
        for key, (name, _) in (node.meta.get("nn_module_stack") or {}).items():
            index = self._keys.setdefault((scope, key, name), len(self.calls))
            scope += (index,)
            if index == len(self.calls):
                self.calls.append(ModuleCall(scope, lines[min(len(scope), len(lines)) - 1] if lines else None))
        return scope

    def _cross(self, stamp: int, used_in: Scope, leaves: bool) -> None:
        made_in = self.spots[stamp].scope
        shared = len(common_scope([made_in, used_in]))
        for index in (*made_in[shared:], *[0] * leaves):
            self.calls[index].outputs[stamp] = None
        for index in used_in[shared:]:
            self.calls[index].inputs[stamp] = None

    def _follow_aliases(self, node: fx.Node, stamp: int) -> None:
        """After a write in place, the nodes that share its memory no longer stand for what they once gave."""
        self._written.update(key for each in _written_by(node) if (key := _storage_of(each)) is not None)
        if _writes(node):
            written = next((example_of(each) for each in node.all_input_nodes), None)
            sharers = self._sharers.get(compiler.storage_key(written), []) if isinstance(written, torch.Tensor) else []
            for other in sharers:
                same = example_of(other) is example_of(node)
                self._latest[other] = stamp if same else len(self.spots)
                if not same:  # a value with no node of its own, so no tap can be mistaken for it
                    self.spots.append(self.spots[stamp]._replace(form=form_of(other)))
        if isinstance(example := example_of(node), torch.Tensor):
            self._sharers.setdefault(compiler.storage_key(example), []).append(node)

    def _find_modules(self, variables: Mapping[str, Any]) -> None:
        """Dynamo's key for a module call begins with the module's `id`."""
        missing = {index: key.partition("@")[0] for (_, key, _), index in self._keys.items()}
        for modules in (_local_modules(variables), _all_modules()):
            found = {str(id(module)): (module, address) for module, address in modules} if missing else {}
            for index in [index for index, key in missing.items() if key in found]:
                module, self.calls[index].address = found[missing.pop(index)]
                self.calls[index].module = weakref.ref(module)


def _writes(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    in_place = node.op.startswith("call") and name.endswith("_") and not name.endswith("__")
    in_place &= node.target not in _NOT_WRITERS
    return in_place or node.target in _WRITERS or node.kwargs.get("inplace") is True


def _written_by(node: fx.Node) -> list[fx.Node]:
    """The nodes whose tensors it changes in place."""
    op = getattr(node.target, "default", node.target)  # of an overload packet
    if isinstance(op, OpOverload):
        facts = facts_of(op)
        given = dict(zip(facts.argument_names, node.args, strict=False)) | node.kwargs
        targets = [given.get(name) for name in facts.written]
    else:
        targets = [node.kwargs.get("out"), *(node.all_input_nodes[:1] if _writes(node) else ())]
    found: list[fx.Node] = []
    fx.map_arg(targets, found.append)
    return found


def _storage_of(node: fx.Node) -> int | None:
    example = example_of(node)
    return compiler.storage_key(example) if isinstance(example, torch.Tensor) else None


def _local_modules(variables: Mapping[str, Any]) -> Iterator[tuple[nn.Module, tuple[str, str] | None]]:
    for name, variable in reversed(list(variables.items())):  # so that `self` has the last word
        if issubclass(type(variable), nn.Module):
            yield from ((module, (name, path)) for path, module in variable.named_modules())


def _all_modules() -> Iterator[tuple[nn.Module, tuple[str, str] | None]]:
    """For globals, and for modules held by other objects. `type`, because `isinstance` would wake lazy proxies."""
    yield from ((each, None) for each in gc.get_objects() if issubclass(type(each), nn.Module))
