"""Sees the graphs that Dynamo hands to any backend. It waits for Dynamo, which most runs never import."""

import contextlib
from typing import Any

from npu_probe.errors import warn
from npu_probe.patching import shared
from npu_probe.recording.shims import patches


@shared
def watch_compiled_functions(undo: contextlib.ExitStack) -> None:
    undo.callback(patches.observe_compiled_graphs(_announced))


def _announced(graph: Any, compiled: Any) -> Any:
    try:
        from npu_probe.recording.sources.compiled.functions import announced

        return announced(graph, compiled)
    except Exception as error:
        warn(f"A compiled graph runs unnoticed, because reading it failed ({type(error).__name__}: {error}).")
        return compiled
