"""The C kernel, for tensors in host memory. Runs no torch operators.

Every function returns None where the kernel cannot help, and raises BufferError for elements that lie outside
their storage, as they do once FSDP or an offloader has resized it to 0.
"""

import torch

from npu_probe.short_path import share
from npu_probe.summary import arrays
from npu_probe.summary.model import Summary

AVAILABLE, INSTRUCTION_SET = arrays.AVAILABLE, arrays.INSTRUCTION_SET
KINDS: dict[torch.dtype, int] = {getattr(torch, name): kind for kind, name in enumerate(arrays.KIND_NAMES)}
_ROW_KINDS = 3  # the first of them, which float32 holds

if AVAILABLE:
    import npu_probe.summary._kernel as _kernel

    share(summarize=_kernel.summarize, fingerprint=_kernel.fingerprint, copy=_kernel.copy)


def summarize_memory(tensor: torch.Tensor, *box: tuple[int, ...] | int) -> Summary | None:
    """The whole summary, in one read. A real shard's `box` is the larger tensor's strides and its first index there."""
    if not AVAILABLE:
        return None
    storage, dtype, offset, stride = tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tensor.stride()
    shape: tuple[int, ...] = tensor.shape
    kind = KINDS.get(dtype)
    if kind is None and dtype.is_complex:
        kind = KINDS.get(dtype.to_real())
        offset, shape, stride = 2 * offset, (*shape, 2), (*(2 * step for step in stride), 1)
    if kind is None:
        return None
    return _kernel.summarize(storage.data_ptr(), storage.nbytes(), int(offset), kind, shape, stride, Summary, *box)


def fingerprint_memory(
    storage: torch.UntypedStorage, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype
) -> str | None:
    """The summary's fingerprint alone, of any part of a storage and for any dtype. Offset and stride count elements."""
    if not AVAILABLE:
        return None
    return _kernel.fingerprint(storage.data_ptr(), storage.nbytes(), offset, dtype.itemsize, shape, stride)


def copy_memory(tensor: torch.Tensor) -> bytearray | None:
    """The elements' bytes in row-major order, for any dtype."""
    if not AVAILABLE:
        return None
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    return _kernel.copy(storage.data_ptr(), storage.nbytes(), offset, tensor.itemsize, tensor.shape, tensor.stride())


def sketch_rows(tensor: torch.Tensor) -> bytearray | None:
    """The sketch of each row, as float32. It has at least two dimensions, and an element."""
    kind = KINDS.get(tensor.dtype, _ROW_KINDS)
    if not AVAILABLE or kind >= _ROW_KINDS:
        return None
    storage, shape, stride = tensor.untyped_storage(), tensor.shape, tensor.stride()
    start = storage.data_ptr(), storage.nbytes(), int(tensor.storage_offset()), kind
    if len(shape) != 4:
        return _kernel.rows(*start, shape, stride, shape[-1])
    batch, a, b, size = shape
    first = _kernel.rows(*start, shape, stride, b * size)
    second = _kernel.rows(*start, (batch, b, a, size), (stride[0], stride[2], stride[1], stride[3]), a * size)
    return None if first is None or second is None else first + second
