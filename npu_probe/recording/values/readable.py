"""Finds out whether and how a tensor's data can be read."""

from typing import NamedTuple

import torch

from npu_probe.recording.shims import distributed, internals
from npu_probe.recording.values.shards import shard_of
from npu_probe.storage.format import Shard
from npu_probe.summary.layout import is_freed

FREED = "their storage had been freed"  # the reason of a skipped value
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MOST_DENSIFIED_ELEMENTS = 2**24
_ordinary_keys: dict[int, bool] = {}


class Readable(NamedTuple):
    tensor: torch.Tensor | None  # dense and strided, or None if there is nothing to read
    reason: str | None = None  # why `tensor` only stands in for the original, or is None
    shard: Shard | None = None
    temporary: bool = False  # `tensor` was made for this reading
    unwaited: bool = False  # a functional collective may still be writing to it


def is_ordinary(tensor: torch.Tensor) -> bool:
    """The common case: the memory holds the values, as the strides say."""
    if type(tensor) not in _PLAIN_TYPES:
        return False
    keys = internals.dispatch_keys(tensor).raw_repr()  # they decide all that is asked below, in one call
    ordinary = _ordinary_keys.get(keys)
    if ordinary is None:
        ordinary = _ordinary_keys[keys] = tensor.layout is torch.strided and not (
            tensor.is_meta
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
            or internals.is_zero_tensor(tensor)
            or internals.is_transform_wrapper(tensor)
        )
    return ordinary


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether a collective's writes to it can be followed. Unlike `is_ordinary`, it admits subclasses."""
    return tensor.layout is torch.strided and not (
        tensor.is_meta or tensor.is_nested or internals.is_fake(tensor) or internals.is_transform_wrapper(tensor)
    )


def make_readable(tensor: torch.Tensor) -> Readable:
    """Call under `unobserved`."""
    while internals.is_transform_wrapper(tensor):
        tensor = internals.unwrap_transform(tensor)
    if isinstance(tensor, distributed.dtensor_class()):
        return make_readable(distributed.local_tensor(tensor))._replace(shard=shard_of(tensor))
    if isinstance(tensor, distributed.async_tensor_class()):
        return make_readable(tensor.elem)._replace(unwaited=not tensor.completed)
    if torch.nn.parameter.is_lazy(tensor):
        return Readable(None, "a lazy parameter has no data yet")
    if tensor.is_meta or internals.is_fake(tensor):
        return Readable(None, "meta and fake tensors have no data")
    if internals.is_zero_tensor(tensor):
        return Readable(None, "a ZeroTensor has no memory")
    if tensor.is_nested:
        return _stand_in(tensor.values(), "nested tensors are measured by their values, and not saved")
    if tensor.is_quantized:
        return _stand_in(tensor.dequantize(), "quantized tensors are measured dequantized, and not saved")
    if tensor.layout is not torch.strided:
        if tensor.numel() > _MOST_DENSIFIED_ELEMENTS:
            return Readable(None, f"a {tensor.layout} tensor is too large to be measured as a dense one")
        return _stand_in(tensor.to_dense(), f"{tensor.layout} tensors are measured as dense ones, and not saved")
    if tensor.is_conj() or tensor.is_neg():
        if is_freed(tensor):
            return Readable(None, FREED)
        return Readable(tensor.resolve_conj().resolve_neg(), temporary=True)
    return Readable(tensor)


def _stand_in(tensor: torch.Tensor, reason: str) -> Readable:
    return Readable(tensor.resolve_conj().resolve_neg(), reason, temporary=True)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape of any tensor, in plain integers; -1 where a size is ragged or symbolic."""
    if torch.nn.parameter.is_lazy(tensor):
        return ()
    if tensor.is_nested and tensor.layout is torch.strided:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(size if type(size) is int else -1 for size in tensor.shape)
