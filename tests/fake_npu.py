"""A stand-in for the `npu` device, backed by CPU tensors. `install()` changes the process for good.

    log = fake_npu.install()
    model.to("npu")(x.to("npu")).sum().backward()
    assert not log.blocking_on(threading.current_thread())

Like an NPU, it runs backward on autograd's device thread, turns a cast to float64 into one to float32, and
refuses to wait during a graph capture. Unlike one, it finishes all work at once, cannot pin memory, and gives
0 for `data_ptr()`. Views share their base's storage object.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
    pytest.skip("the stand-in device needs a newer torch", allow_module_level=True)

aten = torch.ops.aten

# Their results, or the shapes of their results, are needed on the host.
_WAITING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}


@dataclasses.dataclass
class Log:
    launches: list[str] = dataclasses.field(default_factory=list)  # every operator but views and allocations
    blocking: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # what waited, and the thread's ident
    missing: set[str] = dataclasses.field(default_factory=set)  # operators to refuse, such as "aten.bitwise_xor"
    capturing: bool = False  # set it to pretend that a graph is being captured
    intercept: Any = None  # takes (func, args, kwargs) on the host's side, in place of the operator

    def blocking_on(self, thread: threading.Thread) -> list[str]:
        return [what for what, ident in self.blocking if ident == thread.ident]

    def clear(self) -> None:
        self.launches.clear()
        self.blocking.clear()


log = Log()


def _block(what: str) -> None:
    if log.capturing:
        raise RuntimeError(f"{what} is illegal during a graph capture")
    log.blocking.append((what, threading.get_ident()))


class NpuTensor(torch.Tensor):
    host: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host: torch.Tensor) -> NpuTensor:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device="npu:0",
            storage_size=host.untyped_storage().nbytes(),
        )
        self.host = host
        return self

    def __repr__(self) -> str:
        return f"NpuTensor({self.host!r})"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, *args, **(kwargs or {}))


def _account(func: Any, args: Any, kwargs: dict[str, Any], to_host: bool) -> None:
    packet = func.overloadpacket
    if str(packet) in log.missing:
        raise NotImplementedError(f"{packet} is not supported on the npu")
    if not (func.is_view or packet in (aten.empty, aten.empty_strided, aten.empty_like, aten._unsafe_view)):
        log.launches.append(str(func))
    if packet in _WAITING:
        _block(str(func))
    elif to_host:
        _block("copy to the host")  # without pinned memory, even a non-blocking one waits
    elif packet is aten.copy_ and args[1].is_cpu and args[1].dim():
        if not (args[2] if len(args) > 2 else kwargs.get("non_blocking")):
            _block("copy to the device")
    elif packet not in (aten.copy_, aten.index, aten.index_put_, aten.index_put) and any(
        isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.dim() for leaf in tree_leaves((args, kwargs))
    ):
        raise RuntimeError(f"{func} expected all tensors to be on the same device, but found npu:0 and cpu")


def _on_host(value: Any) -> Any:
    if isinstance(value, NpuTensor):
        return value.host
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _follow_host(tensor: NpuTensor) -> None:
    """Mirrors what `resize_`, `t_` and the like did to the host tensor."""
    host = tensor.host
    layout = (host.storage_offset(), host.shape, host.stride())
    if layout != (tensor.storage_offset(), tensor.shape, tensor.stride()):
        if host.untyped_storage().nbytes() != tensor.untyped_storage().nbytes():
            torch._functionalize_unsafe_set(tensor, NpuTensor(host))
        with no_dispatch():
            aten.as_strided_.default(tensor, host.shape, host.stride(), host.storage_offset())


def _run(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    target = args[0].device if func is aten.copy_.default else kwargs.get("device")
    to_host = target is not None and target.type == "cpu"
    _account(func, args, kwargs, to_host and func.overloadpacket in (aten.copy_, aten._to_copy))
    if kwargs.get("dtype") is torch.float64 and not to_host:
        kwargs["dtype"] = torch.float32
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, NpuTensor)]
    args, kwargs = tree_map(_on_host, (args, kwargs))
    result = log.intercept(func, args, kwargs) if log.intercept else func(*args, **kwargs)

    def wrap(host: torch.Tensor) -> NpuTensor:
        for tensor in inputs:
            if tensor.host is host and func._schema.is_mutable:
                _follow_host(tensor)
                return tensor
        wrapper = NpuTensor(host)
        for tensor in inputs:
            if torch._C._is_alias_of(tensor.host, host):
                torch._functionalize_unsafe_set(wrapper, tensor)
                break
        return wrapper

    return result if to_host else tree_map_only(torch.Tensor, wrap, result)


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return _run(aten.copy_.default, target, source, non_blocking)


class Stream:
    def __init__(self, device: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        _block("Stream.synchronize")

    def wait_stream(self, stream: Stream) -> None:
        pass


class Event:
    def record(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        _block("Event.synchronize")


class _Runtime(backend_registration._DummyBackendModule):
    """`torch.npu`."""

    Stream = Stream
    Event = Event

    def __init__(self) -> None:
        self._default = Stream()
        self._local = threading.local()

    def current_stream(self, device: Any = None) -> Stream:
        return getattr(self._local, "stream", self._default)

    @contextlib.contextmanager
    def stream(self, stream: Stream) -> Iterator[None]:
        previous, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = previous

    def is_current_stream_capturing(self) -> bool:
        return log.capturing

    def synchronize(self, device: Any = None) -> None:
        _block("synchronize")

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


_libraries: list[torch.library.Library] = []  # a library's kernels go when it does


def install() -> Log:
    """Makes "npu" a device, once, and returns the log of what it does."""
    if not _libraries:
        backend_registration._setup_privateuseone_for_python_backend("npu", backend_module=_Runtime())
        # `Module.to` would otherwise replace parameters, and untie those that are shared.
        torch.__future__.set_swap_module_params_on_conversion(True)
        library = torch.library.Library("aten", "IMPL")
        for factory in (aten.empty.memory_format, aten.empty_strided.default):
            library.impl(factory, functools.partial(_run, factory), "PrivateUse1")
        library.impl("_copy_from", _copy_from, "PrivateUse1")
        _libraries.append(library)
        # Autograd's device thread needs the GIL to free its last task, and aborts if Python has ended by then.
        atexit.register(time.sleep, 0.2)
    return log
