"""One operator's file in a GE or kernel dump: a length, a protobuf header, and the payloads."""

import functools
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from npu_probe.interop import layouts
from npu_probe.interop.calls import Remarks, Stored, broken, item_size, lost, read_elements
from npu_probe.storage.tensors import Bytes

_DTYPES = {
    **{1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int16", 6: "uint16", 7: "int32", 8: "int64"},
    **{9: "uint32", 10: "uint64", 11: "bool", 12: "float64", 16: "complex64", 17: "complex128", 27: "bfloat16"},
    **{34: "float8_e5m2", 35: "float8_e4m3fn"},
}
_LONGEST_HEADER = 2**24
_OUTPUT, _INPUT, _OP_NAME = 3, 4, 6  # fields of DumpData
_DTYPE, _LAYOUT, _SHAPE, _ORIGINAL_OP = 1, 2, 3, 4  # fields of an input or output
_SIZE = {_INPUT: 5, _OUTPUT: 6}  # the original shape and the number of groups are the two fields after it


class Operator(NamedTuple):
    name: str
    inputs: list[Stored]
    outputs: list[Stored]
    origins: list[tuple[str, int] | None]  # for each output, the operator and index that it had before fusion


class _Message:
    """Protobuf's wire format. Its library would need CANN's schema compiled, and pins its own version hard."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, list[int]] = defaultdict(list)
        self._blobs: dict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            field, wire_type = divmod(key, 8)
            if wire_type == 0:
                number, at = _varint(data, at)
                self._numbers[field].append(number)
                continue
            if wire_type not in (1, 2, 5):
                raise ValueError("its header is not a protobuf message")
            size, at = _varint(data, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
            if at + size > len(data):
                raise ValueError("its header is cut short")
            self._blobs[field].append(data[at : at + size])
            at += size

    def number(self, field: int) -> int:
        return (self._numbers[field] or [0])[-1]

    def text(self, field: int) -> str:
        return b"".join(self._blobs[field][-1:]).decode(errors="replace")

    def messages(self, field: int) -> list["_Message"]:
        return [_Message(blob) for blob in self._blobs[field]]

    def shape(self, field: int) -> tuple[int, ...]:
        sizes: list[int] = []
        for message in self.messages(field):
            sizes += message._numbers[1]
            packed, at = b"".join(message._blobs[1]), 0
            while at < len(packed):
                size, at = _varint(packed, at)
                sizes.append(size)
        if len(sizes) > 16:
            raise ValueError(f"its header gives a tensor {len(sizes)} dimensions")
        return tuple(sizes)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise ValueError("its header is cut short")


def read_operator(path: Path, remarks: Remarks) -> Operator:
    """Reads the header alone."""
    try:
        with path.open("rb") as file:
            total, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(total - 8, _LONGEST_HEADER):
                raise ValueError(f"it announces a header of {length:,} bytes, and has {total:,} in all")
            header = _Message(file.read(length))
        tensors: dict[int, list[Stored]] = {_INPUT: [], _OUTPUT: []}
        offset = 8 + length
        for side, found in tensors.items():
            for message in header.messages(side):
                size = message.number(_SIZE[side])
                if offset + size > total:
                    raise ValueError(f"its tensors end at byte {offset + size:,} or later, and it has {total:,}")
                found.append(_tensor(path, offset, message, _SIZE[side], remarks))
                offset += size
        origins = [next(iter(each.messages(_ORIGINAL_OP)), None) for each in header.messages(_OUTPUT)]
    except (OSError, ValueError) as error:
        return Operator("", [], [lost(broken(path, error), remarks)], [None])
    named = [(each.text(1), each.number(2)) if each else None for each in origins]
    return Operator(header.text(_OP_NAME), tensors[_INPUT], tensors[_OUTPUT], named)


def _tensor(path: Path, offset: int, header: _Message, size_field: int, remarks: Remarks) -> Stored:
    size, original, groups = header.number(size_field), header.shape(size_field + 1), header.number(size_field + 2)
    code, layout, shape = header.number(_DTYPE), header.number(_LAYOUT), header.shape(_SHAPE)
    if not size and 0 not in shape:
        return Stored(_DTYPES.get(code, ""), original or shape, reason="the dump holds no data for it")
    if code not in _DTYPES:
        remarks.note(f"Tensors of GE's data type {code} are not read, so they are not compared.")
        return Stored(f"ge_type_{code}", original or shape, reason=f"torch has no match for GE's data type {code}")
    dtype = _DTYPES[code]
    if math.prod(shape) * item_size(dtype) > size:
        raise ValueError(f"a {dtype}{list(shape)} does not fit the {size:,} bytes that it is given")
    if layout in layouts.PLAIN:
        return Stored(dtype, shape, functools.partial(read_elements, path, offset, dtype, shape))
    if groups > 1 or not layouts.can_unblock(layout, shape, original):
        remarks.note(f"Some tensors in GE's layout {layout} cannot be put in order, so they are not compared.")
        return Stored(dtype, original or shape, reason=f"GE's layout {layout}, as {list(shape)}, is not converted")

    def read() -> Bytes:
        return layouts.unblock(read_elements(path, offset, dtype, shape), item_size(dtype), layout, shape, original)

    return Stored(dtype, original, read)
