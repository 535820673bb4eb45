"""Aligns the trace that `NPUGraph.debug_dump` writes."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import xxhash

from npu_probe.ascend.imports import when_imported
from npu_probe.errors import ProbeError, warn
from npu_probe.patching import patch, shared
from npu_probe.trace.align import PathLike, align_trace

_GRAPHS = "torch_npu.npu.graphs"
_VENDOR_ALIGNER = "torch_npu.npu._npugraph_utils"

_in_debug_dump = ContextVar("in_debug_dump", default=False)
_held = threading.Event()  # if someone has patched over us, our wrappers stay, and step aside once this is clear


def patch_npugraph() -> Callable[[], None]:
    """Make `NPUGraph.debug_dump(path)` also write `<name>.aligned.json`. Returns the undo.

    It may be called before torch_npu is imported. The patch stays until every call of this has been undone.
    """
    if _GRAPHS in sys.modules:
        if not hasattr(_graph_class(), "debug_dump"):
            raise ProbeError("This torch_npu has no NPUGraph.debug_dump, so there is nothing to align. Upgrade it.")
    elif sys.modules.get("torch_npu") is None and importlib.util.find_spec("torch_npu") is None:
        raise ProbeError("patch_npugraph needs torch_npu, which is not installed. For a file, use align_trace.")
    return patch_when_used()


@shared
def patch_when_used(undo: contextlib.ExitStack) -> None:
    """The same, but it does nothing in a process that never imports a torch_npu with `debug_dump`."""
    _held.set()
    undo.callback(_held.clear)
    undo.callback(when_imported(_GRAPHS, lambda: _wrap_debug_dump(undo)))
    undo.callback(when_imported(_VENDOR_ALIGNER, lambda: _replace_vendor_aligner(undo)))


def _graph_class() -> Any:
    return getattr(sys.modules[_GRAPHS], "NPUGraph", None)


def _wrap_debug_dump(undo: contextlib.ExitStack) -> None:
    original = getattr(_graph_class(), "debug_dump", None)
    if original is None:
        return

    @functools.wraps(original)
    def debug_dump(graph: object, /, *args: Any, **kwargs: Any) -> Any:
        if not _held.is_set() or _in_debug_dump.get():
            return original(graph, *args, **kwargs)
        path: Any = args[0] if args else kwargs.get("debug_path")
        before = _file_state(path)
        token = _in_debug_dump.set(True)
        try:
            result = original(graph, *args, **kwargs)
        finally:
            _in_debug_dump.reset(token)
        # With no finished capture, the runtime only warns, and leaves an older file as it is.
        if _file_state(path) not in (None, before):
            try:
                align_trace(os.fsdecode(path))
            except Exception as error:
                warn(f"The raw dump is intact, but its aligned trace was not written or updated. {error}")
        return result

    undo.callback(patch(_graph_class(), "debug_dump", debug_dump))


def _replace_vendor_aligner(undo: contextlib.ExitStack) -> None:
    module = sys.modules[_VENDOR_ALIGNER]
    original = getattr(module, "align_trace_json", None)
    if original is None:
        return

    def align_trace_json(input: PathLike, output: PathLike | None = None, merge_gap: float = 0.0) -> Any:
        if not _held.is_set():
            return original(input, output, merge_gap)
        return None if _in_debug_dump.get() else align_trace(input, output, merge_gap)

    undo.callback(patch(module, "align_trace_json", align_trace_json))


def _file_state(path: Any) -> tuple[int, ...] | None:
    """With the content, because two dumps can fall within one tick of the file system's clock."""
    try:
        file = Path(os.fsdecode(path))
        if not file.is_file():
            return None
        status = file.stat()
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, xxhash.xxh3_64_intdigest(file.read_bytes())
    except (OSError, TypeError, ValueError):
        return None
