"""The references of custom operators."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

from npu_probe.checking.operators import name_of
from npu_probe.checking.outcome import first_line
from npu_probe.checking.shipped import SHIPPED
from npu_probe.errors import ConfigError

Reference = Callable[..., Any]
F = TypeVar("F", bound=Reference)

registered: dict[str, Reference] = {}  # by `namespace.name` or `namespace.name.overload`


@overload
def register_reference(op: object) -> Callable[[F], F]: ...
@overload
def register_reference(op: object, reference: F) -> F: ...
def register_reference(op: object, reference: Reference | None = None) -> Any:
    """Say what an operator should compute, for `npu-probe replay` and `task="check"`.

        @npu_probe.register_reference("mylib::row_sum")
        def row_sum(x):
            return x.sum(-1)

    `op` is a name or the operator. The reference gets its arguments, with contiguous CPU tensors, in float64
    where they were floating. An operator may be its own reference, which shows faults of layout and precision only.
    """
    name = name_of(op)
    if name is None:
        raise ConfigError(f"{op!r} is no operator. Give a name such as 'mylib::row_sum', or torch.ops.mylib.row_sum.")

    def register(function: F) -> F:
        if not callable(function):
            raise ConfigError(f"The reference of {name} cannot be {function!r}. Give a function.")
        registered[name] = function
        return function

    return register if reference is None else register(reference)


def reference_of(name: str) -> Reference | None:
    packet = name.rpartition(".")[0]
    return registered.get(name) or registered.get(packet) or SHIPPED.get(packet)


def is_shipped(name: str) -> bool:
    """Whether the operator has a reference of ours, and none of the user's in its place."""
    reference = reference_of(name)
    return reference is not None and reference is SHIPPED.get(name.rpartition(".")[0])


def load_references(module: str) -> None:
    """Run a file, or import a module, that the user has named. As with `python`, it can import its neighbours."""
    is_file = module.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    try:
        if is_file:
            runpy.run_path(module)
        else:
            importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"Cannot load the references in {module} ({first_line(error)}). Give a .py file or a module that imports."
        ) from None
    finally:
        sys.path.pop(0)
