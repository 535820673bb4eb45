"""The probe that `NPU_PROBE` starts."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist

from npu_probe.attach.endings import guard_exit
from npu_probe.attach.job import Job
from npu_probe.errors import DumpError
from npu_probe.recording.identity import Identity, id_from_store, identify, launcher_identity
from npu_probe.recording.probe import Probe
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.sources.compiled.feeding import flush_whole
from npu_probe.recording.sources.modules import ModuleSource
from npu_probe.recording.stepping import Stepper
from npu_probe.storage.folder import read_header


class FedModules(ModuleSource):
    """Gets its calls from the tripwire's wrapper, and installs none of its own."""

    def install(self) -> Callable[[], None]:
        return lambda: None


class AmbientProbe(Probe):
    gives_way = True
    watches_all_threads = True
    module_source = FedModules

    def __init__(self, job: Job, inherited_group: bool) -> None:
        self._job = job
        self._inherited_group = inherited_group
        config = job.config()
        with _one_at_a_time(config.dump_path):
            super().__init__(config, None, job.file)

    @property
    def modules(self) -> FedModules | None:
        return self._modules if isinstance(self._modules, FedModules) else None

    def flush(self) -> None:
        flush_whole(self._capture)

    def finish(self, cause: str) -> None:
        """Close every probe, because the process is about to end."""
        for probe in reversed(list(Probe.open_probes)):
            if probe._recorder is not None and probe._recorder.is_mid_call():
                probe._recorder.note(f"{cause} ended the process during a call, so the dump is incomplete.", lost=True)
            probe.close()

    def _install(self, recorder: Recorder, stepper: Stepper) -> None:
        super()._install(recorder, stepper)
        self._undo.callback(guard_exit(self.finish))

    def _identify(self) -> Identity:
        """A rank that a process has only inherited is not its own."""
        job, launched = self._job, launcher_identity(str(self.config.ranks))
        if dist.is_available() and dist.is_initialized() and not self._inherited_group:
            # The launcher's id comes first: the children of a rank can work it out too. The store's tells
            # apart two launches with the same variables.
            return identify()._replace(run_id=launched.run_id, launch_id=id_from_store()) if launched else identify()
        identity = launched or Identity(0, 1, job.id)
        if job.first_pid != os.getpid() and job.rank == os.environ.get("RANK"):
            return identity._replace(rank=None)
        with contextlib.suppress(DumpError):  # a shell script may start several outermost processes
            if not launched and read_header(self.config.dump_path / "rank0").run_id == job.id:
                return identity._replace(rank=None)
        return identity


@contextlib.contextmanager
def _one_at_a_time(dump: Path) -> Iterator[None]:
    """Keeps two processes with no rank from both taking rank0."""
    with contextlib.ExitStack() as stack:
        if launcher_identity() is None and not (dist.is_available() and dist.is_initialized()):
            with contextlib.suppress(OSError):  # no locks here, or no folder, which the claim then explains
                dump.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(dump, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may have copied the descriptor
        yield
