"""Reads a JSON, TOML or YAML file as editors really save them."""

import codecs
import json
import sys
from pathlib import Path
from typing import Any

import yaml

from npu_probe.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique)


_PARSERS = {".json": _parse_json, ".toml": tomllib.loads, ".yaml": _parse_yaml, ".yml": _parse_yaml}
SUFFIXES = tuple(_PARSERS)


def read_mapping(path: Path) -> dict[Any, Any]:
    if path.suffix.lower() not in _PARSERS:
        raise ConfigError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}.")
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    try:
        content = _PARSERS[path.suffix.lower()](text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot parse {path}: {' '.join(str(error).split())}. Correct the file.") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds a {type(content).__name__}. It must map names to values.")
    return content
