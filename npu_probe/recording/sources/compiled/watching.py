"""Sees the graphs that Dynamo hands to any backend, and each call of compiled code, whenever it was compiled."""

import contextlib
from typing import Any

from npu_probe.errors import warn
from npu_probe.patching import shared
from npu_probe.recording.active import active_capture
from npu_probe.recording.context import Compiled
from npu_probe.recording.shims import patches


@shared
def watch_compiled_functions(undo: contextlib.ExitStack) -> None:
    undo.callback(patches.observe_compiled_graphs(_announced))
    undo.callback(patches.observe_compiled_calls(_note_entry))


def _note_entry() -> None:
    if (capture := active_capture()) is not None:
        capture.recorder.thread().note_compiled(Compiled.ENTERED)


def _announced(graph: Any, compiled: Any) -> Any:
    try:
        from npu_probe.recording.sources.compiled.functions import announced

        return announced(graph, compiled)
    except Exception as error:
        warn(f"A compiled graph runs unnoticed, because reading it failed ({type(error).__name__}: {error}).")
        return compiled
