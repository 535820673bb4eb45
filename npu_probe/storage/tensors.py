"""Reads saved tensors."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec
import numpy as np
import numpy.typing as npt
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


class _Entry(msgspec.Struct, gc=False):
    data_offsets: tuple[int, int]


class _Header(NamedTuple):
    path: str
    start: int  # of the data
    size: int  # of the file
    entries: dict[str, _Entry]


class TensorStore:
    """The tensor files that one step points at.

    It keeps only their headers. The values of one token lie in many files, and `safe_open` would either parse a header
    for each of them or keep all files mapped.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._headers: dict[int, _Header] = {}

    def read(self, number: int, key: str) -> Bytes:
        try:
            path, start, size, entries = self._headers.get(number) or self._read_header(number)
            first, last = entries[key].data_offsets
            if not 0 <= first <= last <= size - start:
                raise ValueError("it is too short")
            data = np.fromfile(path, np.uint8, last - first, offset=start + first)
        except (OSError, KeyError, ValueError, msgspec.DecodeError) as error:
            path = str(self._folder / tensor_file_name(number))
            raise DumpError(f"The tensor file {path} is missing or damaged ({error}). Copy the dump again.") from None
        if xxhash.xxh3_128_hexdigest(data.data) != key:
            raise DumpError(f"The tensor file {path} is damaged: its bytes have changed. Copy the dump again.")
        return data

    def _read_header(self, number: int) -> _Header:
        path = self._folder / tensor_file_name(number)
        size = path.stat().st_size
        with open(path, "rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), size)
            entries = msgspec.json.decode(file.read(length), type=dict[str, _Entry])
        return self._headers.setdefault(number, _Header(str(path), 8 + length, size, entries))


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
