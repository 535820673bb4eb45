"""Runs the Python kernel of a custom operator under a dispatch mode, so that the mode sees the operators inside it."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from npu_probe.recording.shims import internals

_C: Any = torch._C
_KEY = _C.DispatchKey
_KERNEL_KEYS = ("", "CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
_BELOW_PYTHON = _C._dispatch_keyset_full_after(_KEY.Python)
_AUTOGRAD = (_KEY.AutogradFunctionality, _KEY.AutogradOther, _KEY.AutogradNestedTensor)
_BACKENDS = ("CPU", "CUDA", "PrivateUse1")
_KEEPS_VERSIONS = torch.__version__ < "2.13"  # there, the writes inside a `custom_op` do not raise versions again


class PythonKernel:
    """An operator whose kernel was registered from Python, with `torch.library` or `custom_op`."""

    def __init__(self, op: internals.OpOverload) -> None:
        self._op = op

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
        keys = _union(map(internals.dispatch_keys, tensors))
        remaining = keys & _BELOW_PYTHON
        if self._has_kernel("BackendSelect"):
            remaining |= _C.DispatchKeySet(_KEY.BackendSelect)
        handle: Any = self._op._handle  # `redispatch` would mistake an argument named `keyset` for its own
        callers_keys = contextlib.nullcontext() if _is_below_another(mode) else _C._RestorePythonTLSSnapshot()
        with callers_keys, _C._ExcludeDispatchKeyGuard(_union(map(_C.DispatchKeySet, self._switched_off(keys)))):
            internals.set_mode(mode, True)
            try:
                return handle.redispatch_boxed(remaining, *args, **kwargs)
            finally:
                internals.set_mode(mode, False)

    def _switched_off(self, keys: Any) -> Iterator[Any]:
        """The keys whose kernels have run for this call before the mode was asked. Each is off below its kernel.

        It is asked at each call, because such a kernel can be registered at any time.
        """
        backend = next((each for each in reversed(_BACKENDS) if keys.has(getattr(_KEY, each))), "")
        own = f"Autograd{backend}"
        if self._has_kernel(own if self._is_registered(own) else "Autograd"):
            yield from _AUTOGRAD
        yield from (getattr(_KEY, name) for each in _BACKENDS if self._has_kernel(name := f"Autocast{each}"))
        if _KEEPS_VERSIONS and self._has_kernel("ADInplaceOrView"):
            yield _KEY.ADInplaceOrView

    def _is_registered(self, key: str) -> bool:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(self._op.name(), key))

    def _has_kernel(self, key: str) -> bool:
        """A fallthrough is none: it runs nothing."""
        is_fallthrough = _C._dispatch_kernel_for_dispatch_key_is_fallthrough
        return self._is_registered(key) and not is_fallthrough(self._op.name(), key)


def _is_below_another(mode: internals.TorchDispatchMode) -> bool:
    own = type(mode).__torch_dispatch__.__code__
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == own.co_name and code is not own for code in codes)


def _union(sets: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, sets, _C.DispatchKeySet(_KEY.Undefined))
