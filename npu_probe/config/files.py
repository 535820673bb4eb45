"""Reads a JSON, TOML or YAML file as editors really save them."""

import codecs
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from npu_probe.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_BYTES = 16 * 2**20  # of a file, and of its text with all aliases written out
MOST_ITEMS = 10**6  # keys, values and members of lists, with all aliases written out
DEEPEST = 32
_TOO_DEEP = f"it is nested more than {DEEPEST} deep, or holds itself"


def _check_size(root: Any, parts_of: Callable[[Any], Iterable[Any] | str]) -> None:
    """A few lines of YAML with aliases can stand for billions of items, or hold themselves.

    `parts_of` gives an item's members, or its text.
    """
    known: dict[int, tuple[int, int, int]] = {}

    def measure(item: Any, depth: int) -> tuple[int, int, int]:
        """Its items, characters and levels."""
        if isinstance(parts := parts_of(item), str):
            return 1, len(parts), 0
        if id(item) not in known and depth < DEEPEST:
            items, characters, levels = zip((1, 0, 0), *(measure(part, depth + 1) for part in parts), strict=True)
            known[id(item)] = sum(items), sum(characters), max(levels) + 1
        size = known.get(id(item))
        if size is None or depth + size[2] > DEEPEST:
            raise ValueError(_TOO_DEEP)
        if size[0] > MOST_ITEMS or size[1] > MOST_BYTES:
            raise ValueError(f"written out, it has more than {MOST_ITEMS:,} items or {MOST_BYTES >> 20} MiB of text")
        return size

    measure(root, 0)


def _parts_of_data(item: Any) -> Iterable[Any] | str:
    return [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list | str) else ""


def _parts_of_node(node: yaml.Node) -> Iterable[Any] | str:
    return [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice")
        mapping[key] = value
    return mapping


class _YamlLoader(yaml.SafeLoader):
    """Leaves scalars as text, for each option to parse: YAML would read `1:30` as 90, and the module `1.10` as 1.1."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node, _parts_of_node)  # now, because merge keys are written out during construction
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " (put a pattern that begins with * in quotes)" if "alias" in f"{error.context} {error.problem}" else ""
        raise ValueError(f"{where}{error.problem}{hint}") from None


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": _parse_json,
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
SUFFIXES = tuple(_PARSERS)


def read_mapping(path: Path) -> dict[Any, Any]:
    if path.suffix.lower() not in _PARSERS:
        raise ConfigError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MOST_BYTES:
        raise ConfigError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for settings. Check the path.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    try:
        content = _PARSERS[path.suffix.lower()](text.replace("\r\n", "\n").replace("\r", "\n"))
        _check_size(content, _parts_of_data)
    except RecursionError:
        raise ConfigError(f"Cannot parse {path}: {_TOO_DEEP}. Correct the file.") from None
    except (ValueError, yaml.YAMLError) as error:
        remedy = "Replace its no-break spaces with plain ones" if "\N{NO-BREAK SPACE}" in text else "Correct the file"
        raise ConfigError(f"Cannot parse {path}: {' '.join(str(error).split())}. {remedy}.") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds a {type(content).__name__}. It must map names to values.")
    return content
