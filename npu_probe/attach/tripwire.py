"""Starts the ambient probe at the first module call: only then are the rank and the kind of process known."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import get_worker_info

from npu_probe.ascend.npugraph import patch_when_used
from npu_probe.attach.endings import SigtermGuard
from npu_probe.attach.job import Job
from npu_probe.errors import warn
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.mode_keys import keep_mode_keys
from npu_probe.recording.shims.patches import observe_module_calls
from npu_probe.recording.sources.compiled.feeding import starters
from npu_probe.recording.sources.compiled.watching import watch_compiled_functions

if TYPE_CHECKING:
    from npu_probe.attach.ambient import AmbientProbe


class Tripwire:
    """Its wrapper stays and feeds the probe. Swapping it for the probe's own would lose other threads' calls."""

    def __init__(self, job: Job, dump_path: Path) -> None:
        self._job = job
        self._dump_path = dump_path
        self._probe: AmbientProbe | None = None
        self._waiting = True
        self._saw_call = False
        self._inherited_group = False
        self._lock = threading.Lock()

    def install(self) -> None:
        observe_module_calls(self._observe)
        patch_when_used()  # here, because a graph may be dumped before any module is called
        starters.append(self._start)
        keep_mode_keys()
        watch_compiled_functions()
        SigtermGuard(self._finish).install()
        os.register_at_fork(after_in_child=self._wait_again)
        atexit.register(self._report_silence)

    def _observe(self, original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._waiting and not internals.is_compiler_graph(module):
            self._start()
        modules = self._probe and self._probe.modules
        return modules.observe(original, module, args, kwargs) if modules else original(module, *args, **kwargs)

    def _start(self) -> None:
        if not self._waiting or _is_helper_process():
            return
        self._saw_call = True
        with self._lock:
            if self._waiting and _probe_class().active is None:  # else an explicit capture has this call
                try:
                    self._probe = _probe_class()(self._job, self._inherited_group)
                finally:
                    self._waiting = False

    def _finish(self, cause: str) -> None:
        if self._probe is not None:
            self._probe.finish(cause)

    def _wait_again(self) -> None:
        self._probe, self._waiting, self._lock = None, True, threading.Lock()
        self._inherited_group = dist.is_available() and dist.is_initialized()

    def _report_silence(self) -> None:
        outermost = self._job.first_pid == os.getpid()
        if outermost and not self._saw_call and not any(self._dump_path.glob("*/run.json")):
            warn(
                f"Nothing was recorded in {self._dump_path}: recording starts at the first call of an nn.Module, "
                "and no selected process made one."
            )


@functools.cache
def _probe_class() -> type[AmbientProbe]:
    """Imported late, because launchers and workers do without. The caller may be inside a mode of its own."""
    with internals.unobserved():
        from npu_probe.attach.ambient import AmbientProbe
    return AmbientProbe


def _is_helper_process() -> bool:
    """A DataLoader worker, a compile worker, or a spawned child that is still importing its parent's script."""
    return (
        get_worker_info() is not None
        or getattr(multiprocessing.current_process(), "_inheriting", False)
        or any(os.path.join("torch", "_inductor", "") in program for program in sys.argv[:1])
    )
