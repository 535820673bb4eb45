"""The modules that one run has called in a step, and their weights in the order of execution."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from npu_probe.layouts.ports.weights import Weight
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record, Value


def is_forward_call(record: Record) -> bool:
    line = record.line
    return line.kind == "module" and line.phase == "forward" and "recomputed" not in line.flags


def activations(values: Sequence[Value], are_results: bool = False) -> list[Value]:
    """Each tensor once, and the real ones first. What a call has changed in place is not among its results."""
    first: dict[Content, Value] = {}
    for value in values:
        if value.role == "activation" and not (are_results and value.written):
            first.setdefault(value.content, value)
    return sorted(first.values(), key=lambda value: is_discrete(value.dtype))


def own_parameters(record: Record) -> list[Value]:
    """A stage has none. It lists those that it reads."""
    is_module = not record.line.flags or not {fmt.STAGE, fmt.KERNEL}.intersection(record.line.flags)
    return [value for value in record.inputs if value.role == "parameter" and is_module]


def has_residual(record: Record) -> bool:
    """Whether it returns two real tensors in the shape of its first input, as `(hidden, residual)` are."""
    given, results = activations(record.inputs), activations(record.outputs, True)
    return bool(given) and sum(v.shape == given[0].shape and not is_discrete(v.dtype) for v in results) > 1


class Tree:
    """Modules are known by their paths, and lie inside the one that first called them.

    `rename` gives a parameter's name as the paths of modules and updates have it.
    """

    def __init__(self, records: Sequence[Record], rename: Callable[[str], str] = str) -> None:
        self.calls: dict[str, list[Record]] = {}  # in the order in which the first calls ended
        self.children: dict[str | None, list[str]] = defaultdict(list)
        self.parent: dict[str, str | None] = {}
        for record in filter(is_forward_call, records):
            self.calls.setdefault(record.module, []).append(record)
        for path, calls in self.calls.items():
            outer = calls[0].parent
            while outer is not None and (outer.module == path or outer.module not in self.calls):
                outer = outer.parent
            self.parent[path] = None if outer is None or path in self.around(outer.module) else outer.module
            self.children[self.parent[path]].append(path)
        held = {path: list(self._own(calls[0], rename)) for path, calls in self.calls.items()}
        names = {weight.name for weights in held.values() for weight in weights}
        for name, content, is_seen in _mentions(records, rename):
            if name not in names and (holder := self._holder(name)) is not None:
                names.add(name)
                held[holder].append(Weight(holder, name.removeprefix(f"{holder}."), name, content, is_seen=is_seen))
        self.weights = [weight for weights in held.values() for weight in weights]

    def around(self, path: str | None) -> Iterator[str]:
        """The module and those that enclose it, from the inside out."""
        while path is not None:
            yield path
            path = self.parent.get(path)

    def _own(self, call: Record, rename: Callable[[str], str]) -> Iterator[Weight]:
        given = next((value.content for value in activations(call.inputs)), None)
        for value in own_parameters(call):
            name = rename(value.name) if value.name else f"{call.module}.{value.path}".lstrip(".")
            yield Weight(call.module, value.path, name, value.content, given)

    def _holder(self, name: str) -> str | None:
        while name and (name := name.rpartition(".")[0]) not in self.calls:
            pass
        return name if name in self.calls else None


def _mentions(records: Sequence[Record], rename: Callable[[str], str]) -> list[tuple[str, Content, bool]]:
    """Parameters wherever they show, and whether as themselves or as a gradient.

    That finds those of a module which is never called, as `MultiheadAttention.out_proj` is not.
    """
    seen, gradients = [], []
    for record in records:
        line = record.line
        if line.kind == "op" and line.phase == "forward":
            whole = (value.content for value in record.inputs if value.role == "parameter")
            seen += [(rename(each.line.name), each, True) for each in whole if each.line.name and each.base is None]
        elif line.kind == "module" and line.phase == "optimizer":
            seen += [(value.path, value.content, True) for value in record.inputs if value.role == "parameter"]
        elif line.kind == "module" and line.phase == "backward":
            gradients += [(v.path.removesuffix(".grad"), v.content, False) for v in record.outputs if v.written]
    return seen + gradients
