"""A stand-in for the `npu` device, backed by CPU tensors. `install()` changes the process for good.

    log = fake_npu.install()
    model.to("npu")(x.to("npu")).sum().backward()
    assert not log.blocking_on(threading.current_thread())

It is as strict as torch_npu's sources say that an NPU is. `fake_npu_queue` has its cards, streams, events and late
errors. Besides, backward runs on autograd's device thread, a cast to float64 gives float32, older chips lack
operators, and a tensor in a private layout holds its elements in another order.

Unlike an NPU, it cannot pin memory, gives 0 for `data_ptr()`, and runs backward on card 0 only.
Views share their base's storage object.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from typing import Any

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
    pytest.skip("the stand-in device needs a newer torch", allow_module_level=True)

from tests.fake_npu_queue import Event, ExternalEvent, Log, Runtime, Stream, block, log

__all__ = ["Event", "ExternalEvent", "NpuTensor", "Stream", "install", "log"]

aten = torch.ops.aten
ND, FRACTAL_NZ = 2, 29

# Their results, or the shapes of their results, are needed on the host.
_WAITING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}
_ALLOCATING = {aten.empty, aten.empty_strided, aten.empty_like}
_JOINED_BY_ONE_KERNEL = 32
_MOST_DIMENSIONS = 8
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OLDER_CHIPS = ("Ascend310P3", "Ascend910A")
_NOT_ON_OLDER_CHIPS = {aten.nan_to_num, aten.bitwise_xor}


class NpuTensor(torch.Tensor):
    host: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host: torch.Tensor, card: int = 0) -> NpuTensor:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=f"npu:{card}",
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
        # Inside a dispatch mode, `to`, `reshape` and `contiguous` arrive whole, and would hide a launch or a wait.
        if func.is_view and func.has_kernel_for_dispatch_key(_COMPOSITE):
            return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        own = {"npu::get_npu_format": format_of, "npu::npu_format_cast": _cast_format}.get(func.name())
        return own(*args) if own else _run(func, *args, **(kwargs or {}))


def format_of(tensor: NpuTensor) -> int:
    return getattr(tensor.host.untyped_storage(), "npu_format", ND)


def _is_launched(func: Any) -> bool:
    return not (func.is_view or func.overloadpacket in _ALLOCATING or func.overloadpacket is aten._unsafe_view)


def _is_refused(func: Any, inputs: list[NpuTensor]) -> bool:
    if str(func.overloadpacket) in log.missing or any(each.dim() > _MOST_DIMENSIONS for each in inputs):
        return True
    lacks = func.overloadpacket in _NOT_ON_OLDER_CHIPS or any(each.dtype is torch.bfloat16 for each in inputs)
    return lacks and log.chip in _OLDER_CHIPS


def _launch(func: Any, args: Any, inputs: list[NpuTensor], stream: Stream) -> bool:
    """Returns whether it will run. As under TASK_QUEUE_ENABLE=2, a refusal is found only in the queue."""
    is_kept = stream.enqueue(str(func), fails=_is_refused(func, inputs))
    joins = func.overloadpacket in (aten.cat, aten.stack)
    log.launches.extend([str(func)] * (-(-len(args[0]) // _JOINED_BY_ONE_KERNEL) if joins else 1))
    return is_kept


def _check_waits(func: Any, args: Any, kwargs: dict[str, Any], to_host: bool, stream: Stream) -> None:
    packet = func.overloadpacket
    if packet in _WAITING or to_host:  # without pinned memory, even a non-blocking copy waits
        stream.finish("copy to the host" if to_host else str(func))
        source = args[1] if packet is aten.copy_ else args[0]
        writer, position = getattr(source.host.untyped_storage(), "written_at", (stream, 0))
        assert writer is stream or position <= writer.done, "read on one stream before another has written it"
    elif packet is aten.copy_ and args[1].is_cpu and args[1].dim():
        if not (args[2] if len(args) > 2 else kwargs.get("non_blocking")):
            block("copy to the device")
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
            torch._functionalize_unsafe_set(tensor, NpuTensor(host, tensor.device.index))
        with no_dispatch():
            aten.as_strided_.default(tensor, host.shape, host.stride(), host.storage_offset())


def _compute(func: Any, args: Any, kwargs: dict[str, Any], is_kept: bool) -> Any:
    if is_kept:
        return log.intercept(func, args, kwargs) if log.intercept else func(*args, **kwargs)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, torch.ones_like, func(*args, **kwargs))  # plausible leftovers


def _run(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, NpuTensor)]
    target = args[0].device if func is aten.copy_.default else kwargs.get("device")
    to_host = target is not None and target.type == "cpu"
    stream = torch.npu.current_stream(inputs[0].device if to_host or target is None else target)
    _check_waits(func, args, kwargs, to_host and func.overloadpacket in (aten.copy_, aten._to_copy), stream)
    is_launched = _is_launched(func) and not to_host
    is_kept = not is_launched or _launch(func, args, inputs, stream)
    if kwargs.get("dtype") is torch.float64 and not to_host:
        kwargs["dtype"] = torch.float32
    if func is aten.view.dtype and format_of(args[0]) != ND:  # the bits lie in blocks
        return NpuTensor(args[0].host.flip(-1).view(args[1]), stream.device.index)
    result = _compute(func, *tree_map(_on_host, (args, kwargs)), is_kept)

    def wrap(host: torch.Tensor) -> NpuTensor:
        if is_launched and not log.capturing:
            host.untyped_storage().written_at = stream, stream.enqueued
        for tensor in inputs:
            if tensor.host is host and func._schema.is_mutable:
                _follow_host(tensor)
                return tensor
        base = next((tensor for tensor in inputs if torch._C._is_alias_of(tensor.host, host)), None)
        if base is None:
            return NpuTensor(host, stream.device.index)
        is_inference = torch.is_inference_mode_enabled()
        with (
            contextlib.nullcontext() if base.is_inference() == is_inference else torch.inference_mode(not is_inference)
        ):
            wrapper = NpuTensor(host, stream.device.index)  # a view is an inference tensor if its base is
        torch._functionalize_unsafe_set(wrapper, base)
        return wrapper

    return result if to_host else tree_map_only(torch.Tensor, wrap, result)


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return _run(aten.copy_.default, target, source, non_blocking)


def _cast_format(tensor: NpuTensor, acl_format: int) -> NpuTensor:
    if log.capturing:
        raise RuntimeError("Cannot run aclop operators during NPU graph capture")
    result = _run(aten.clone.default, tensor)
    result.host.untyped_storage().npu_format = acl_format
    return result


class _Runtime(Runtime, backend_registration._DummyBackendModule):
    """`torch.npu`."""

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return torch.get_rng_state()  # its kernels draw from the CPU's generator

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


_libraries: list[torch.library.Library] = []  # a library's kernels go when it does


def install() -> Log:
    """Makes "npu" a device, once, and returns the log of what it does."""
    if not _libraries:
        backend_registration._setup_privateuseone_for_python_backend("npu", backend_module=_Runtime())
        # `Module.to` would otherwise replace parameters, and untie those that are shared.
        torch.__future__.set_swap_module_params_on_conversion(True)
        library, vendors = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "FRAGMENT")
        for factory in (aten.empty.memory_format, aten.empty_strided.default):
            library.impl(factory, functools.partial(_run, factory), "PrivateUse1")
        library.impl("_copy_from", _copy_from, "PrivateUse1")
        vendors.define("get_npu_format(Tensor self) -> int")
        vendors.define("npu_format_cast(Tensor self, int acl_format) -> Tensor")
        _libraries.extend([library, vendors])
        # Autograd's device thread needs the GIL to free its last task, and aborts if Python has ended by then.
        atexit.register(time.sleep, 0.2)
    return log
