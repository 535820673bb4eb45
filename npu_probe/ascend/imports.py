"""Waits for a module to be imported. It is loaded while Python starts, so it imports only the standard library."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """An import finder that leaves the finding to the others, and calls back once one module has run."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._imported)  # type: ignore[assignment]
        return spec

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _imported(self) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._callback()


class _Loader:
    """Gives the module its real loader back before it runs."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._callback()


def when_imported(name: str, callback: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that ends the waiting."""
    if name in sys.modules:
        callback()
        return lambda: None
    finder = AfterImport(name, callback)
    sys.meta_path.insert(0, finder)
    return finder.cancel
