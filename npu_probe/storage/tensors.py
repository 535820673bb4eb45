"""Reads saved tensors."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
import numpy.typing as npt
import safetensors
import xxhash

from npu_probe.errors import DumpError
from npu_probe.storage.format import ValueLine, tensor_file_name
from npu_probe.storage.geometry import extent, walk

if TYPE_CHECKING:
    import torch

Bytes = npt.NDArray[np.uint8]


class TensorSource(Protocol):
    def read(self, number: int, key: str) -> Bytes:
        """The row-major bytes that a value's `tensor` points at."""


class TensorStore:
    """The tensor files of one process. One file is open at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: tuple[int, safetensors.safe_open] | None = None

    def read(self, number: int, key: str) -> Bytes:
        path = self._folder / tensor_file_name(number)
        try:
            if self._open is None or self._open[0] != number:
                self._open = number, safetensors.safe_open(path, framework="np")
            data: Bytes = self._open[1].get_tensor(key)
        except (OSError, TypeError, safetensors.SafetensorError) as error:
            raise DumpError(f"The tensor file {path} is missing or damaged ({error}). Copy the dump again.") from None
        if xxhash.xxh3_128_hexdigest(data.data) != key:
            raise DumpError(f"The tensor file {path} is damaged: its bytes have changed. Copy the dump again.")
        return data


def rebuild_view(data: Bytes, base: ValueLine, view: ValueLine) -> Bytes:
    """The row-major bytes of a view, from those of its base."""
    if view.offset == base.offset and walk(view.shape, view.stride) == walk(base.shape, base.stride):
        return data
    if 0 in view.shape:
        return data[:0]
    start, span = view.offset - base.offset, extent(base.shape, base.stride)
    if start < 0 or start + extent(view.shape, view.stride) > span or min(view.stride + base.stride, default=0) < 0:
        raise DumpError(f"Value {view.id} lies outside its base, so the dump is damaged. Record it again.")
    elements = data.view(f"V{data.nbytes // math.prod(base.shape)}")
    memory = np.zeros(span, elements.dtype)

    def laid_out(line: ValueLine, first: int) -> npt.NDArray[np.void]:
        strides = [step * elements.itemsize for step in line.stride]
        return np.lib.stride_tricks.as_strided(memory[first:], line.shape, strides)

    laid_out(base, 0)[...] = elements.reshape(base.shape)
    return laid_out(view, start).flatten().view(np.uint8)


def to_torch(data: Bytes, dtype_name: str, shape: tuple[int, ...]) -> torch.Tensor:
    import torch

    dtype = vars(torch).get(dtype_name)
    if not isinstance(dtype, torch.dtype):
        raise DumpError(f"torch {torch.__version__} has no dtype {dtype_name!r}. Read the dump with a newer torch.")
    if data.nbytes != math.prod(shape) * dtype.itemsize:
        raise DumpError(f"A saved tensor does not fit {dtype_name}{list(shape)}: the dump is damaged. Record it again.")
    if not data.nbytes:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)
