"""Reads .npy files without pickle, and checks their headers before anything is allocated."""

import functools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from npu_probe.interop.calls import Stored, broken, read_elements
from npu_probe.storage.tensors import Bytes


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    offset: int


def read_header(path: Path) -> NpyHeader:
    try:
        with path.open("rb") as file:
            if npy.read_magic(file) != (1, 0):  # later versions are for huge headers, which no tensor has
                raise ValueError("it is not in version 1 of the .npy format")
            header = NpyHeader(*npy.read_array_header_1_0(file), file.tell())
            left = os.fstat(file.fileno()).st_size - header.offset
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        raise broken(path, error) from None
    size = math.prod(header.shape) * header.dtype.itemsize
    if min(header.shape, default=0) < 0 or (not header.dtype.hasobject and size > left):
        raise broken(path, f"it is too short for the {header.dtype}{list(header.shape)} that its header announces")
    if header.dtype.name in ("float128", "complex256"):
        raise broken(path, f"no tensor has the dtype {header.dtype}")
    return header


def read_small(path: Path) -> np.ndarray[Any, Any]:
    try:
        array: np.ndarray[Any, Any] = np.load(path, allow_pickle=False)
    except (OSError, ValueError, OverflowError) as error:
        raise broken(path, error) from None
    return array


def read_tensor(path: Path, header: NpyHeader) -> Bytes:
    data = read_elements(path, header.offset, header.dtype.name, header.shape).view(header.dtype)
    array = data.reshape(header.shape, order="F" if header.fortran_order else "C")
    return np.ascontiguousarray(array, header.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def describe_npy(path: Path, header: NpyHeader | None = None) -> Stored:
    header = header or read_header(path)
    if header.dtype.kind not in "biufc":
        raise broken(path, f"it holds {header.dtype}, not numbers")
    return Stored(header.dtype.name, header.shape, functools.partial(read_tensor, path, header), maybe_bfloat16=True)
