"""Waits for torch to be imported. It runs while Python starts, so it imports only the standard library."""

import atexit
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from npu_probe.attach.job import JOB_VARIABLE, VARIABLE, Job
from npu_probe.errors import ConfigError

if TYPE_CHECKING:
    from npu_probe.config import Config, TorchairDump

_BAD_CONFIGURATION = 2


class _AfterImport:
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

    def _imported(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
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


def attach() -> None:
    """Called when `npu_probe` is imported with the variable set."""
    if is_waiting() or "npu_probe.attach.tripwire" in sys.modules:
        return
    job = Job.join()
    if "torch" in sys.modules:
        _arm(job)
        return
    sys.meta_path.insert(0, _AfterImport("torch", lambda: _arm(job)))
    # Arming needs modules of that package, so none of them may be the one that is half imported at the time.
    sys.meta_path.insert(0, _AfterImport("npu_probe.recording", lambda: importlib.import_module("torch")))


def is_waiting() -> bool:
    return any(isinstance(finder, _AfterImport) for finder in sys.meta_path)


def stand_down() -> str | None:
    """For our own commands: neither they nor their workers record. Returns the value that the variable had."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _AfterImport)]
    os.environ.pop(JOB_VARIABLE, None)
    return os.environ.pop(VARIABLE, None) or None


def _arm(job: Job) -> None:
    if os.environ.get(VARIABLE) != job.target:  # the script has changed the variable before importing torch
        if not os.environ.get(VARIABLE):
            return
        job = Job.join()
    try:
        config = job.config()
    except ConfigError as error:
        # Not an exception: libraries swallow those around `import torch`, and the run would go unrecorded.
        print(f"npu_probe: cannot use {VARIABLE}={job.target}. {error}", file=sys.stderr)
        raise SystemExit(_BAD_CONFIGURATION) from None
    job.export()
    from npu_probe.attach.tripwire import Tripwire

    Tripwire(job, config.dump_path).install()
    if config.torchair is not None and config.enabled:
        _await_compilers(job, config, config.torchair)


def _await_compilers(job: Job, config: "Config", wanted: "TorchairDump") -> None:
    """They are not imported here, because that replaces signal handlers, and only one of them may be used."""
    from npu_probe.attach.compiler_configs import MODULES, CompilerConfigs

    configs = CompilerConfigs(config, wanted)
    for name in MODULES:
        if name in sys.modules:
            configs.patch(name)
        else:
            sys.meta_path.insert(0, _AfterImport(name, functools.partial(configs.patch, name)))
    atexit.register(lambda: job.first_pid == os.getpid() and configs.report_silence())
