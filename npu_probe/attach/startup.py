"""Waits for torch to be imported. It runs while Python starts, so it imports only the standard library."""

import atexit
import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING

from npu_probe.ascend.imports import AfterImport
from npu_probe.attach.job import JOB_VARIABLE, VARIABLE, Job
from npu_probe.errors import ConfigError

if TYPE_CHECKING:
    from npu_probe.config import Config, TorchairDump

_BAD_CONFIGURATION = 2
_armed: list[Job] = []


class _AfterImport(AfterImport):
    """One that `NPU_PROBE` has set."""


def attach() -> None:
    """Called when `npu_probe` is imported with the variable set."""
    if is_waiting() or _armed:
        return
    job = Job.join()
    if "torch" in sys.modules:
        _arm(job)
        return
    sys.meta_path.insert(0, _AfterImport("torch", lambda: _arm(job)))
    # Arming needs modules of those packages, so none of them may be the one that is half imported at the time.
    for package in ("npu_probe.recording", "npu_probe.monitoring"):
        sys.meta_path.insert(0, _AfterImport(package, lambda: importlib.import_module("torch")))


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
        if config.level == "L2":
            importlib.import_module("npu_probe.ascend.kernel_dump").require_package()
    except ConfigError as error:
        # Not an exception: libraries swallow those around `import torch`, and the run would go unrecorded.
        print(f"npu_probe: cannot use {VARIABLE}={job.target}. {error}", file=sys.stderr)
        raise SystemExit(_BAD_CONFIGURATION) from None
    job.export()
    _armed.append(job)
    if config.monitor is None:
        from npu_probe.attach.tripwire import Tripwire

        Tripwire(job, config.dump_path).install()
    else:
        from npu_probe.attach.monitoring import MonitorTripwire

        MonitorTripwire(job).install()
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
    atexit.register(configs.report_silence, job.first_pid)
