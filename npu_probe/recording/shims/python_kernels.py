"""Runs the Python kernel of a custom operator under a dispatch mode, so that the mode sees the operators inside it."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch

from npu_probe.recording.shims import internals

_C: Any = torch._C
_KEY = _C.DispatchKey
_KERNEL_KEYS = ("", "CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
_BELOW_PYTHON = _C._dispatch_keyset_full_after(_KEY.Python)
# An operator's own kernel for one of these has run before the mode is asked, and switches its key off below it.
_SWITCHED_OFF_BY_KERNEL = {
    **dict.fromkeys(
        ("Autograd", "AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1"),
        (_KEY.AutogradFunctionality, _KEY.AutogradOther, _KEY.AutogradNestedTensor),
    ),
    **{name: (getattr(_KEY, name),) for name in ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")},
}
if torch.__version__ < "2.13":  # in 2.7 and 2.9, the writes inside a `custom_op` do not raise versions again
    _SWITCHED_OFF_BY_KERNEL["ADInplaceOrView"] = (_KEY.ADInplaceOrView,)


class PythonKernel:
    """An operator whose kernel was registered from Python, with `torch.library` or `custom_op`."""

    def __init__(self, op: internals.OpOverload) -> None:
        self._op = op
        has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
        keys = (key for name, keys in _SWITCHED_OFF_BY_KERNEL.items() if has_kernel(name) for key in keys)
        self._switched_off = _union(map(_C.DispatchKeySet, keys))
        self._selects_backend = _C.DispatchKeySet(_KEY.BackendSelect if has_kernel("BackendSelect") else _KEY.Undefined)

    @staticmethod
    def of(op: internals.OpOverload) -> PythonKernel | None:
        prefix = op.name().replace("::", "/")
        return PythonKernel(op) if any(f"{prefix}/{key}" in torch.library._impls for key in _KERNEL_KEYS) else None

    @staticmethod
    def is_next(types: tuple[type, ...]) -> bool:
        """For a mode's handler: whether no tensor subclass, other mode or transform stands before the kernel."""
        return not (types or _C._len_torch_dispatch_stack() or internals.transforms_active())

    def run_under(self, mode: internals.TorchDispatchMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call it from the handler of `mode`.

        A handler runs with autocast and autograd off. The kernel gets them back as its caller had them, unless it
        would have run without them anyway, below another handler.
        """
        tensors = [leaf for leaf in internals.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        keys = _union(map(internals.dispatch_keys, tensors)) & _BELOW_PYTHON | self._selects_backend
        callers_keys = contextlib.nullcontext() if _is_below_another(mode) else _C._RestorePythonTLSSnapshot()
        with callers_keys, _C._ExcludeDispatchKeyGuard(self._switched_off):
            internals.set_mode(mode, True)
            try:
                return self._op.redispatch(keys, *args, **kwargs)
            finally:
                internals.set_mode(mode, False)


def _is_below_another(mode: internals.TorchDispatchMode) -> bool:
    own = type(mode).__torch_dispatch__.__code__
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == own.co_name and code is not own for code in codes)


def _union(sets: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, sets, _C.DispatchKeySet(_KEY.Undefined))
