"""Turns lines into JSON and back."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, get_args, get_origin

import msgspec

from npu_probe.short_path import share, with_shared_slots
from npu_probe.storage.format import CallLine, Line, SourceLine, ValueLine
from npu_probe.summary.model import Summary

_id_of = operator.attrgetter("id")
_encoder = msgspec.json.Encoder(enc_hook=_id_of)
share(encode=_encoder.encode, Raw=msgspec.Raw, CallLine=CallLine, ValueLine=ValueLine, Summary=Summary)
for _kind in (CallLine, ValueLine, SourceLine, Summary):
    with_shared_slots(_kind)
T = TypeVar("T")


def encode(item: object) -> bytes:
    try:
        return _encoder.encode(item)
    except UnicodeEncodeError:  # a lone surrogate, as in a file name that is not UTF-8
        return _encoder.encode(_escaped(msgspec.to_builtins(item, enc_hook=_id_of)))


def encode_lines(lines: Sequence[Line | msgspec.Raw]) -> bytes:
    items = [_with_explicit_norm(line) if type(line) is ValueLine else line for line in lines]
    try:
        return _encoder.encode_lines(items)
    except UnicodeEncodeError:
        return b"".join(encode(item) + b"\n" for item in items)


def _with_explicit_norm(line: ValueLine) -> object:
    """The norm of finite float64 values can overflow, and msgspec would write that as null."""
    if line.summary is None or line.summary.norm != math.inf:
        return line
    fields = msgspec.to_builtins(line, enc_hook=_id_of)
    fields["summary"]["norm"] = "inf"
    return fields


def _escaped(item: Any) -> Any:
    if isinstance(item, str):
        return item.encode("utf-8", "backslashreplace").decode()
    if isinstance(item, dict):
        return {_escaped(key): _escaped(value) for key, value in item.items()}
    return [_escaped(value) for value in item] if isinstance(item, list | tuple) else item


class _AnyLine(msgspec.Struct):
    type: str = ""


class LineDecoder(Generic[T]):
    def __init__(self, union: Any) -> None:
        self._decoder = msgspec.json.Decoder(union, strict=False)  # not strict: "inf" and "nan" are floats
        self._tags = {(get_origin(member) or member).__struct_config__.tag for member in get_args(union)}

    def decode_all(self, text: bytes) -> list[T] | None:
        """Much quicker than line by line. None if any line is damaged or of an unknown kind."""
        try:
            return self._decoder.decode_lines(text)
        except (msgspec.DecodeError, ValueError):
            return None

    def decode(self, text: bytes) -> T | None:
        """None for a line of a kind that a later release added. Raises ValueError for a damaged one."""
        try:
            try:
                line: T = self._decoder.decode(text)
            except msgspec.ValidationError:
                if msgspec.json.decode(text, type=_AnyLine).type in self._tags:
                    raise
                return None
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        return line
