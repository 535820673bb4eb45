"""Records the collectives that torch_npu starts on its backend directly, as if they were c10d's operators."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from npu_probe.ascend import hccl
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import distributed, internals
from npu_probe.recording.shims.patches import observe_method
from npu_probe.recording.sources.op_facts import BackendMethod

_OPERATORS = {name: BackendMethod(name, name in hccl.TRANSFERS) for name in hccl.METHODS}


class DirectCollectives:
    """Wraps those methods, and hands each call to the dispatch mode where that is on."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._undo = contextlib.ExitStack()

    def install(self) -> Callable[[], None]:
        self._undo.callback(hccl.when_backend_loads(self._wrap_all))
        return self._undo.close

    def _wrap_all(self, backend: type) -> None:
        for name in hccl.METHODS:
            if hasattr(backend, name):
                self._undo.callback(observe_method(backend, name, functools.partial(self._observe, name)))

    def _observe(self, name: str, original: Any, backend: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        start, mode = functools.partial(original, backend, *args, **kwargs), recorder.threads.mode
        # As for any operator, the mode is off meanwhile. So it does not see torch_npu's own wrapper as well.
        if mode is None or not internals.set_mode(mode, False):
            return start()
        try:
            arguments = None
            with recorder.guarded(f"reading the arguments of HCCL's {name}"):
                group = distributed.group_of_backend(backend)
                arguments = hccl.METHODS[name](*args, **kwargs) | {"process_group": group, "start": start}
            return start() if arguments is None else mode.__torch_dispatch__(_OPERATORS[name], (), (), arguments)
        finally:
            internals.set_mode(mode, True)
