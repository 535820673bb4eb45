"""Splits nested arguments and results into tensors and plain values, each under its path."""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from npu_probe.recording.shims import internals
from npu_probe.short_path import accelerated, share
from npu_probe.storage.format import encode_float

Tensors = list[tuple[str, torch.Tensor]]

DEEPEST = 6
_LONGEST_LIST = 64
_LONGEST_TEXT = 200
_ARRAY_TYPES = "?bBhHiIlLqefdFD"  # those that torch has too
_INTEGER = {int}
_SCALARS = (bool, int, float, str, type(None))
_SEQUENCES = (list, tuple)
_MOST_REMEMBERED_TYPES = 256
_no_settings: set[type] = set()  # no attribute of these types is a setting
_opaque_types: dict[type, str] = {}  # such as a cache or a configuration, and what stands for them
_NAMED = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)


@accelerated
def split(item: Any, path: str, tensors: Tensors, plain: dict[str, Any], depth: int = 0) -> None:
    kind = type(item)
    if kind is torch.Tensor:
        tensors.append((path, item))
    elif item is None or kind is bool:
        plain[path] = item
    elif kind is list and len(item) <= _LONGEST_LIST and _INTEGER.issuperset(map(type, item)) and item:  # a shape
        plain[path] = item.copy()
    elif kind in _opaque_types:
        plain[path] = _opaque_types[kind]
    elif isinstance(item, torch.Tensor):
        tensors.append((path, item))
    elif is_plain(item) or depth == DEEPEST:
        plain[path] = to_json(item)
    elif isinstance(item, np.ndarray) and item.dtype.char in _ARRAY_TYPES:
        tensors.append((path, _from_array(item)))
    elif isinstance(item, _SEQUENCES):
        for index, member in enumerate(item):
            split(member, f"{path}.{index}", tensors, plain, depth + 1)
    elif isinstance(item, Mapping):
        for key, member in item.items():
            inner: dict[str, Any] = {}
            split(member, f"{path}.{key}", tensors, inner, depth + 1)
            keep_all(plain, inner.items())
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        for field in dataclasses.fields(item):
            split(getattr(item, field.name, None), f"{path}.{field.name}", tensors, plain, depth + 1)
    else:
        text = plain[path] = to_json(item)
        depends_on_item = isinstance(item, np.ndarray | type) or item.__class__ is not kind
        if text == f"<{kind.__name__}>" and not depends_on_item and len(_opaque_types) < _MOST_REMEMBERED_TYPES:
            _opaque_types[kind] = text


def keep_all(plain: dict[str, Any], members: Iterable[tuple[str, Any]]) -> None:
    """Two members can have one path, as in `{"a.b": 1, "a": {"b": 2}}`."""
    for path, member in members:
        while path in plain:
            path += "'"
        plain[path] = member


@accelerated
def split_arguments(
    names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any], plain: dict[str, Any]
) -> Tensors:
    """The tensors among a call's arguments. The rest goes into `plain`. A position beyond `names` is its own name."""
    tensors: Tensors = []
    for index, argument in enumerate(args):
        split(argument, names[index] if index < len(names) else str(index), tensors, plain)
    for name, argument in kwargs.items():
        split(argument, name, tensors, plain)
    return tensors


def split_result(result: Any, plain: dict[str, Any]) -> Tensors:
    """Likewise for a result. One with no tensor in sight may keep them in its attributes, as a distribution does."""
    tensors: Tensors = []
    split(result, "output", tensors, plain)
    if not tensors and isinstance(attributes := getattr(result, "__dict__", None), dict):
        split(attributes, "output", tensors, {})
    return tensors


@accelerated
def add_settings(attributes: dict[str, Any], plain: dict[str, Any]) -> None:
    """Add a module's public attributes that are settings to the plain arguments of its call."""
    for name, attribute in attributes.copy().items():
        if name[0] != "_" and type(attribute) not in _no_settings:
            _add_setting(name, attribute, plain)


def _add_setting(name: str, attribute: Any, plain: dict[str, Any]) -> None:
    if is_setting(attribute):
        plain[f"self.{name}" if name in plain else name] = to_json(attribute)
    elif not isinstance(attribute, _SEQUENCES) and len(_no_settings) < _MOST_REMEMBERED_TYPES:
        _no_settings.add(type(attribute))


def _from_array(array: "np.ndarray[Any, Any]") -> torch.Tensor:
    with internals.unobserved():
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def is_plain(item: Any) -> bool:
    if isinstance(item, _SEQUENCES):
        return all(isinstance(member, _SCALARS) for member in item)
    return isinstance(item, _SCALARS)


def is_setting(item: Any) -> bool:
    """Whether an attribute goes into its module's record. A device does not: it differs between healthy runs."""
    kind: type = type(item)
    return is_plain(item) or _is_named_constant(kind)


@functools.lru_cache(1024)
def _is_named_constant(kind: type) -> bool:
    return kind is torch.dtype or issubclass(kind, enum.Enum) or _is_pybind_enum(kind)


def _is_pybind_enum(kind: type) -> bool:
    """`ReduceOp` is no enum, but wraps one as its `op`."""
    is_bound = any(each.__name__ == "pybind11_object" for each in kind.__mro__)
    return is_bound and ("__members__" in vars(kind) or kind.__name__ == "ReduceOp")


def to_json(item: Any) -> Any:
    """An object that we cannot look into becomes its class name in angle brackets. Its own code never runs."""
    if item is None or type(item) is bool or (type(item) is int and -(2**63) <= item < 2**64):
        return item
    if isinstance(item, enum.Enum):
        return f"{type(item).__name__}.{item.name or item.value}"  # a combination of flags may have no name
    if isinstance(item, int):
        return int(item) if -(2**63) <= item < 2**64 else hex(item)
    if isinstance(item, float):
        return encode_float(float(item))
    if isinstance(item, str):
        return str(item) if len(item) <= _LONGEST_TEXT else _shortened(item[:_LONGEST_TEXT], item)
    if isinstance(item, _SEQUENCES) and is_plain(item):
        members = [to_json(member) for member in item[:_LONGEST_LIST]]
        return members if len(item) <= _LONGEST_LIST else [*members, _shortened("", item)]
    if isinstance(item, _NAMED):
        return str(item)
    if isinstance(item, complex):
        return [encode_float(float(item.real)), encode_float(float(item.imag))]
    if isinstance(item, np.bool_ | np.integer | np.float16 | np.float32):
        return to_json(item.item())
    if _is_pybind_enum(type(item)):
        member = getattr(item, "op", item)
        return f"{type(member).__name__.replace('RedOpType', 'ReduceOp')}.{member.name}"
    return f"<{type(item).__name__}>"


def long_lists(arguments: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The whole of each argument that `to_json` cuts as a list."""
    return {
        name: [*map(to_json, item)]
        for name, item in arguments
        if isinstance(item, _SEQUENCES) and len(item) > _LONGEST_LIST and is_plain(item)
    }


def _shortened(start: str, whole: Any) -> str:
    return f"{start}... ({len(whole)} in all, hash {xxhash.xxh3_64_hexdigest(ascii(whole).encode())})"


share(longest_list=_LONGEST_LIST, longest_text=_LONGEST_TEXT)
share(no_settings=_no_settings, opaque_types=_opaque_types, add_setting=_add_setting)
