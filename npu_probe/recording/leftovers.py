"""Takes the dispatch mode of a closed probe off the threads that still have it.

Each thread has its own stack of modes, which no other can change, and a mode cannot remove itself: torch puts it back
after each operator. So a light wrapper around module calls stays until each such thread has made one, or has ended.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims.mode_keys import keep_mode_keys
from npu_probe.recording.shims.patches import observe_module_calls


class LeftoverModes:
    """Make it before the probe undoes its own patches, and call `wait_for_threads` after that."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder: Recorder | None = recorder
        self._undos: list[Callable[[], None]] = [keep_mode_keys()]

    def sweep(self) -> None:
        """Clears the calling thread and, if that was the last, removes the wrapper."""
        if (recorder := self._recorder) is not None:
            recorder.sync_mode()
            if any(thread.has_mode for thread in recorder.threads.alive()):
                return
        self._recorder = None
        for undo in self._undos:  # again at each call, for a wrapper that lay under another's and has come back
            undo()

    def wait_for_threads(self) -> None:
        if self._recorder is not None and len(self._undos) == 1:
            self._undos.append(observe_module_calls(self._observe))

    def _observe(self, original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.sweep()
        return original(module, *args, **kwargs)
