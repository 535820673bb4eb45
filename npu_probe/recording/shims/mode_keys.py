"""Keeps torch's dispatch keys in step with its stack of modes.

`inference_mode` and compiled functions put the keys back as they found them, but not the stack. A step can begin
inside one. If our mode came then, it would see no more operators. If it went, every later operator would raise.
"""

import contextlib
import sys
from typing import Any

import torch

from npu_probe.ascend.imports import when_imported
from npu_probe.patching import patch, shared
from npu_probe.recording.shims import internals

_C: Any = torch._C
_KEYS = _C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot


@shared
def keep_mode_keys(undo: contextlib.ExitStack) -> None:
    """A probe may close inside an inference block: `with` has looked up our `__exit__` by then."""
    original = torch.inference_mode.__exit__

    @internals.hide_from_dynamo(callees_too=True)
    def __exit__(block: Any, *exception: Any) -> None:
        original(block, *exception)
        _align()

    undo.callback(patch(torch.inference_mode, "__exit__", __exit__))
    undo.callback(when_imported("torch._dynamo", lambda: _align_after_compiled_calls(undo)))


def _align_after_compiled_calls(undo: contextlib.ExitStack) -> None:
    """A compiled function calls this one last, with Dynamo switched off."""
    owner, name = sys.modules["torch._dynamo.eval_frame"], "_maybe_set_eval_frame"
    original: Any = getattr(owner, name, None)

    @internals.hide_from_dynamo(callees_too=False)
    def set_eval_frame(callback: object) -> object:
        _align()
        return original(callback)

    if original is not None:
        undo.callback(patch(owner, name, set_eval_frame))


@internals.hide_from_dynamo(callees_too=True)
def _align() -> None:
    has_modes = _C._len_torch_dispatch_stack() > 0
    if has_modes != _C._dispatch_tls_is_dispatch_key_included(_KEYS[0]):
        for key in _KEYS:
            _C._dispatch_tls_set_dispatch_key_included(key, has_modes)
