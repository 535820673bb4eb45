"""Sees the graphs that Dynamo hands to any backend. It waits for Dynamo, which most runs never import."""

import contextlib
import sys
from typing import Any

from npu_probe.ascend.imports import when_imported
from npu_probe.errors import warn
from npu_probe.patching import patch, shared

_DYNAMO = "torch._dynamo"


@shared
def watch_compiled_functions(undo: contextlib.ExitStack) -> None:
    undo.callback(when_imported(_DYNAMO, lambda: _patch(undo)))


def _patch(undo: contextlib.ExitStack) -> None:
    """The private name is here, because `torch_internals` may be the module that is importing Dynamo."""
    owner: Any = getattr(sys.modules.get(f"{_DYNAMO}.output_graph"), "OutputGraph", None)
    original: Any = getattr(owner, "call_user_compiler", None)

    def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(output, graph, *args, **kwargs)
        if output.export:
            return compiled
        try:
            from npu_probe.recording.sources.compiled.functions import announced

            return announced(graph, compiled)
        except Exception as error:
            warn(f"A compiled graph runs unnoticed, because reading it failed ({type(error).__name__}: {error}).")
            return compiled

    if original is not None:
        undo.callback(patch(owner, "call_user_compiler", call_user_compiler))
