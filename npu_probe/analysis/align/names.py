"""`--map`: gives the reference's modules the target's names, so that they pair."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from npu_probe.analysis.align.view import View, at_path
from npu_probe.analysis.calls import is_update
from npu_probe.config.files import read_mapping
from npu_probe.errors import ConfigError
from npu_probe.storage.records import Value

MapSource = str | os.PathLike[str] | Mapping[str, str]


def _prefix_pattern(path: str) -> re.Pattern[str]:
    """Matches a module and all inside it. The empty path is the root."""
    return re.compile("(.+?)".join(map(re.escape, path.split("*"))) + r"(?=\.|\Z)" if path else "", re.DOTALL)


class _Entry:
    def __init__(self, target: str, reference: str) -> None:
        self.target, self.reference = target, reference
        self.in_target, self.in_reference = _prefix_pattern(target), _prefix_pattern(reference)


class ModuleMap:
    """Each entry is `target path: reference path`. The entry that matches most of a path wins."""

    def __init__(self, source: MapSource) -> None:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise ConfigError(f"`map` cannot be {source!r}. Give a file, or a dict from target to reference paths.")
        where = "`map`" if isinstance(source, Mapping) else str(source)
        pairs = list(_flattened(source if isinstance(source, Mapping) else read_mapping(Path(source)), where))
        if not pairs:
            raise ConfigError(f"{where} has no entries. Write them as `target path: reference path`.")
        taken: dict[str, str] = {}
        for target, reference in pairs:
            if target.count("*") != reference.count("*"):
                raise ConfigError(f"In {where}, {target!r} and {reference!r} need the same number of *.")
            if taken.setdefault(reference, target) != target:
                raise ConfigError(f"In {where}, {taken[reference]!r} and {target!r} both pair with {reference!r}.")
        self._entries = [_Entry(*pair) for pair in pairs]
        self._renamed: dict[str, str] = {}
        self._target_paths: set[str] = set()
        self._reference_paths: set[str] = set()

    def apply(self, reference: View, target: View) -> View:
        """The reference with the target's paths of modules and parameters. `Record.name` stays its own."""
        view = replace(reference.copied(), rename=self.rename)
        inside = [record for record in view.records if record.call is not None or record.module]
        names = self.names({record.module for record in inside}, {record.module for record in target.records})
        for record in inside:
            record.module = names[record.module]
        for record in view.records:
            if is_update(record):
                record.inputs, record.outputs = (
                    list(map(self._moved, each)) for each in (record.inputs, record.outputs)
                )
            elif record.kind == "module" and record.phase == "backward":
                record.outputs = [self._moved(value) if value.written else value for value in record.outputs]
        return view

    def _moved(self, value: Value) -> Value:
        return at_path(value, self.rename(value.path))

    def names(self, reference_paths: Collection[str], target_paths: Collection[str]) -> dict[str, str]:
        """The target's name for each path of the reference. No two get the same."""
        self._reference_paths.update(reference_paths)
        self._target_paths.update(target_paths)
        names = {path: self.rename(path) for path in reference_paths}
        claimed = {new for old, new in names.items() if new != old}
        return names | {path: f"{path} (reference)" for path in claimed if names.get(path) == path}

    def reference_paths(self, target_path: str) -> list[str]:
        return [path for path in self._reference_paths if self.rename(path) == target_path]

    def unmatched(self) -> Iterator[str]:
        for entry in self._entries:
            sides = (
                ("target", entry.target, entry.in_target, self._target_paths),
                ("reference", entry.reference, entry.in_reference, self._reference_paths),
            )
            lacks = [f"the {side} has no {path!r}" for side, path, at, paths in sides if not any(map(at.match, paths))]
            if lacks:
                hint = " The target's paths go on the left." if len(lacks) == 2 else ""
                yield f"The map's entry {entry.target!r} matches nothing: {', and '.join(lacks)}.{hint}"

    def rename(self, path: str) -> str:
        if path not in self._renamed:
            found = [(match, entry) for entry in self._entries if (match := entry.in_reference.match(path))]
            best = max(found, key=lambda pair: (pair[0].end(), len(pair[1].reference)), default=None)
            self._renamed[path] = path if best is None else self._rewritten(path, *best)
        return self._renamed[path]

    def _rewritten(self, path: str, match: re.Match[str], entry: _Entry) -> str:
        parts = list(match.groups())
        if entry.reference.startswith("*."):  # it stands for the enclosing module, which may have an entry too
            parts[0] = self.rename(parts[0])
        start = "".join(text + part for text, part in zip(entry.target.split("*"), [*parts, ""], strict=True))
        return ".".join(filter(None, (start, path[match.end() :].removeprefix("."))))


def _flattened(mapping: Mapping[Any, Any], where: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """TOML reads a dotted key as nested tables."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, where, f"{prefix}{key}.")
        elif type(value) in (str, int):
            yield f"{prefix}{key}", str(value)
        else:
            raise ConfigError(f"In {where}, {key!r} pairs with {value!r}. Give the path of a module, in quotes.")
