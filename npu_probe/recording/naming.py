"""Gives each module its dotted path, with wrappers left out."""

import inspect
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from npu_probe.recording.call_sites import is_users_file
from npu_probe.recording.shims import internals

_names_by_method: weakref.WeakKeyDictionary[FunctionType, tuple[str, ...]] = weakref.WeakKeyDictionary()


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def innermost(module: nn.Module) -> nn.Module:
    while (inner := internals.wrapped_module(module)) is not None:
        module = inner
    return module


def class_name(module: nn.Module) -> str:
    """FSDP2 and parametrizations swap in a subclass of their own making."""
    kind = type(module)
    while kind.__module__.startswith(("torch.distributed.", "torch.nn.utils.parametrize", "abc")) and kind.__bases__:
        if not kind.__name__.endswith(kind.__bases__[-1].__name__) or kind.__bases__[-1] is nn.Module:
            break
        kind = kind.__bases__[-1]
    return kind.__name__


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the parameters that can be given by position. A method's are worked out once for its class."""
    if not (isinstance(function, MethodType) and isinstance(function.__func__, FunctionType)):
        return _positional_names(function)
    if function.__func__ not in _names_by_method:
        _names_by_method[function.__func__] = _positional_names(function)
    return _names_by_method[function.__func__]


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def running_methods() -> Iterator[tuple[nn.Module, str]]:
    """The modules whose methods are on this thread's stack, each with the method's name. The innermost comes first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_argcount and code.co_name != "__init__" and is_users_file(code.co_filename):
            first: Any = frame.f_locals.get(code.co_varnames[0])
            if issubclass(type(first), nn.Module) and hasattr(type(first), code.co_name):
                yield innermost(first), code.co_name


def _holds(model: nn.Module, module: nn.Module) -> bool:
    return model is not module and any(each is module for each in model.modules())


class Named:
    __slots__ = (
        "always",
        "argument_names",
        "has_own_call",
        "label",
        "mutes",
        "op",
        "path",
        "reference",
    )

    def __init__(self, module: nn.Module, path: str, reference: "weakref.ref[nn.Module]") -> None:
        self.path = path
        self.op = class_name(module)
        self.argument_names: tuple[str, ...] | None = None
        self.reference = reference
        self.label: str | None = None  # if it is no attribute of the model: its name under whichever module calls it
        self.always = False  # the user asked for it, so it is recorded at any level
        self.has_own_call = False  # its class replaces `__call__`, and that is where it is recorded
        self.mutes = False  # nothing inside it is recorded


class Names:
    """Keyed by `id`, because modules need not be hashable. No module is kept alive."""

    def __init__(self, models: Iterable[nn.Module] | None) -> None:
        self._by_id: dict[int, Named] = {}
        self._every_module = models is None
        self._root_counts: Counter[str] = Counter()
        self._has_root = False
        self._roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._listener: Callable[[nn.Module, Named], None] = lambda *_: None
        self._lock = threading.RLock()  # two threads may meet a model at once
        for model in models or ():
            self.add_root(model)

    def listen(self, listener: Callable[[nn.Module, Named], None]) -> None:
        """Tell `listener` of each module that has a name or gets one."""
        self._listener = listener
        for named in list(self._by_id.values()):
            if (module := named.reference()) is not None:
                listener(module, named)

    def model_around(self, module: nn.Module, path: str) -> nn.Module | None:
        """The model that a module is a part of, unless it is one itself."""
        models = () if path in self._roots else list(self._roots.values())
        return next((model for model in models if _holds(model, module)), None)

    def add_root(self, model: nn.Module) -> None:
        if id(innermost(model)) not in self._by_id:
            self._add_root(innermost(model))

    def find(self, module: nn.Module, caller: nn.Module | None) -> Named | None:
        """None for a wrapper, whose inner module gets the record, and for a module that is not of the model."""
        named = self._by_id.get(id(module))
        if named is not None:
            if named.label is not None and caller is not None and (outer := self._by_id.get(id(innermost(caller)))):
                named.path = join(outer.path, named.label)
            return named
        if internals.is_compiler_graph(module):
            return None
        inner = innermost(module)
        if inner is not module:
            # The inner module of a compiled one is never called, so the wrapper speaks for it.
            return self.find(inner, caller) if internals.is_compiled_wrapper(module) else None
        with self._lock:
            return self._by_id.get(id(module)) or self._adopt(module, caller)

    def _adopt(self, module: nn.Module, caller: nn.Module | None) -> Named | None:
        outer = self._by_id.get(id(innermost(caller))) if caller is not None else None
        if caller is not None and outer is not None:
            self._add(innermost(caller), outer.path, again=True)  # children may have been added since
            label = f"({class_name(module)})"
            self._add(module, join(outer.path, label), label=label)
        elif self._every_module:
            # A loss that is made anew in each step would walk the stack each time, and keep its locals alive.
            is_passing = self._has_root and next(module.parameters(), None) is None
            # Its model may be running without our knowledge, as in `model.forward(x)`.
            if owners := [] if is_passing else [owner for owner, _ in running_methods() if _holds(owner, module)]:
                self.add_root(owners[-1])
                self._add(owners[-1], self._by_id[id(owners[-1])].path, again=True)
            self.add_root(module)
        return self._by_id.get(id(module))

    def single_out(self, module: nn.Module, path: str) -> Named:
        """Name a module, unless it has a name as part of the model."""
        self._add(innermost(module), path)
        return self._by_id[id(innermost(module))]

    def constants(self, module: nn.Module) -> Iterable[tuple[torch.Tensor, str, str]]:
        """Each parameter and buffer in and below a module, with its role and full name."""
        for member in module.modules():
            if (named := self._by_id.get(id(member))) is not None:
                for role, tensors in zip(("parameter", "buffer"), internals.own_tensors(member), strict=True):
                    yield from ((t, role, join(named.path, name)) for name, t in tensors.items() if t is not None)

    def all_constants(self) -> Iterable[torch.Tensor]:
        """The parameters and buffers of every module that has a name."""
        for named in list(self._by_id.values()):
            if (module := named.reference()) is not None:
                yield from (t for tensors in internals.own_tensors(module) for t in tensors.values() if t is not None)

    def _add_root(self, module: nn.Module) -> None:
        path = ""
        if self._has_root:
            kind = class_name(module)
            self._root_counts[kind] += 1
            path = f"{kind}#{self._root_counts[kind]}"
        self._has_root, self._roots[path] = True, module
        self._add(module, path)

    def _add(self, module: nn.Module, path: str, again: bool = False, label: str | None = None) -> None:
        key = id(module)
        if key not in self._by_id:
            self._by_id[key] = Named(module, path, weakref.ref(module, lambda _: self._by_id.pop(key, None)))
            self._by_id[key].label = label
            self._listener(module, self._by_id[key])
        elif not again:
            return
        for name, child in module.named_children():
            self._add(innermost(child), join(path, name), label=name if self._by_id[key].label else None)
