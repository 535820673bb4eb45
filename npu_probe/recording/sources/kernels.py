"""Level L2: runs the selected operators under the vendor's kernel dump."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from npu_probe.ascend.kernel_dump import KernelDump
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.op_facts import OpFacts


class Kernels:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._dump = KernelDump(recorder.writer.folder)
        self._lock = threading.Lock()

    def run(self, facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        # A collective waits for other ranks, which may not be dumping, and has no compute kernel of its own.
        if facts.is_view or facts.allocates or facts.collective or not _uses_npu((*args, *kwargs.values())):
            return internals.call_faithfully(facts.op, args, kwargs, facts.tracks_versions)
        if recorder.tape is not None:
            recorder.note("Kernels inside a device graph are not dumped, because a capture may not synchronise.")
            return internals.call_faithfully(facts.op, args, kwargs, facts.tracks_versions)
        with self._lock:
            recorder.writer.flush()  # or the writer's own kernels would be dumped too
            self._switch(self._dump.start, f"starting the kernel dump of {facts.name}")
            try:
                return internals.call_faithfully(facts.op, args, kwargs, facts.tracks_versions)
            finally:
                self._switch(self._dump.stop, f"ending the kernel dump of {facts.name}")

    def _switch(self, action: Callable[[], None], doing: str) -> None:
        try:
            action()
        except Exception as error:
            self._recorder.fault(doing, error)


def _uses_npu(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_uses_npu, argument))
    device = argument.device if isinstance(argument, torch.Tensor) else argument
    return isinstance(device, torch.device) and device.type == "npu"
