"""`--map`: gives the reference's modules the target's names, so that they pair. `--write-map` writes such a file."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from npu_probe.analysis.align.view import View, at_path
from npu_probe.analysis.calls import is_update
from npu_probe.config.files import SUFFIXES, read_mapping
from npu_probe.errors import ConfigError
from npu_probe.layouts.ports.weights import Fusion, kind_of, numbers_in
from npu_probe.storage.records import Value

MapSource = str | os.PathLike[str] | Mapping[str, str | Sequence[str]]
_Paths = list[str]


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
        lists = list(_flattened(source if isinstance(source, Mapping) else read_mapping(Path(source)), where))
        if not lists:
            raise ConfigError(f"{where} has no entries. Write them as `target path: reference path`.")
        taken: dict[str, str] = {}
        for mine, theirs in lists:
            target, reference = ", ".join(mine), ", ".join(theirs)
            if len({path.count("*") for path in (*mine, *theirs)}) > 1:
                raise ConfigError(f"In {where}, {target!r} and {reference!r} need the same number of *.")
            if min(len(mine), len(theirs)) > 1:
                raise ConfigError(f"In {where}, {target!r} pairs with {reference!r}. Give one module on one side.")
            for path in theirs:
                if taken.setdefault(path, target) != target:
                    remedy = "If it is fused, give both in one key, with a comma between them."
                    raise ConfigError(f"In {where}, {taken[path]!r} and {target!r} both pair with {path!r}. {remedy}")
        self._entries = [_Entry(mine[0], theirs[0]) for mine, theirs in lists if len(mine) == len(theirs)]
        self._fused = [(mine, theirs) for mine, theirs in lists if len(mine) != len(theirs)]
        self._fused.sort(key=lambda paths: paths[0][0].count("*"))  # an entry for one layer goes before that for all
        self._found: set[int] = set()  # those of them that have matched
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

    def has_entry(self, reference_path: str) -> bool:
        """Whether an entry names this very module, and not just one around it."""
        found = (entry.in_reference.match(reference_path) for entry in self._entries)
        return any(match and match.end() == len(reference_path) for match in found)

    def fusions(self, target_paths: Collection[str], reference_paths: Mapping[str, str]) -> list[Fusion]:
        """The fused modules that lists name. `reference_paths` has the name that `apply` gave to each."""
        found: list[Fusion] = []
        own, renamed = ({path: path for path in side} for side in (target_paths, reference_paths.values()))
        for number, paths in enumerate(self._fused):
            side = int(len(paths[0]) > 1)
            # A leading * stands for the enclosing module, which may have an entry too.
            names = own, renamed if paths[1][0].startswith("*.") else reference_paths
            for match in filter(None, map(_prefix_pattern(paths[side][0]).fullmatch, names[side])):
                parts = [_filled(path, match.groups()) for path in paths[1 - side]]
                if all(part in names[1 - side] for part in parts):
                    found.append((side, names[side][match.string], [names[1 - side][part] for part in parts]))
                    self._found.add(number)
        return found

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
        for number, (mine, theirs) in enumerate(self._fused):
            if number not in self._found:
                key, others = ", ".join(mine), ", ".join(theirs)
                yield f"The map's entry {key!r} matches nothing: the target lacks it, or the reference {others!r}."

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
        return ".".join(filter(None, (_filled(entry.target, parts), path[match.end() :].removeprefix("."))))


def _filled(pattern: str, parts: Sequence[object]) -> str:
    return "".join(f"{text}{part}" for text, part in zip(pattern.split("*"), [*parts, ""], strict=True))


def _flattened(mapping: Mapping[Any, Any], where: str, prefix: str = "") -> Iterator[tuple[_Paths, _Paths]]:
    """TOML reads a dotted key as nested tables."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, where, f"{prefix}{key}.")
            continue
        paths = value if isinstance(value, list | tuple) else [value]
        if not paths or any(type(path) not in (str, int) for path in paths):
            remedy = "Give the path of a module, in quotes, or a list of them."
            raise ConfigError(f"In {where}, {key!r} pairs with {value!r}. {remedy}")
        yield _between_commas([f"{prefix}{key}"]), _between_commas(paths)


def _between_commas(texts: Sequence[object]) -> _Paths:
    return [path.strip() for text in texts for path in str(text).split(",")]


def save_map(names: Mapping[str, str | list[str]], path: Path) -> None:
    """Writes them in the format that the file's name calls for."""
    suffix, entries = path.suffix.lower(), _with_patterns(names)
    if suffix not in SUFFIXES:
        raise ConfigError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".toml":
        quoted = ([json.dumps(each, ensure_ascii=False) for each in entry] for entry in entries.items())
        text = "".join(f"{mine} = {theirs}\n" for mine, theirs in quoted)
    elif suffix == ".json":
        text = json.dumps(entries, indent=2, ensure_ascii=False) + "\n"
    else:
        text = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, default_flow_style=False, width=2**20)
    try:
        path.expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None


def _with_patterns(names: Mapping[str, str | list[str]]) -> dict[str, str | list[str]]:
    """One entry with `*` for all layers, where they are paired alike and have the same numbers on both sides."""
    kinds: dict[str, dict[str, str | list[str]]] = defaultdict(dict)
    for mine, theirs in names.items():
        kinds[", ".join(map(kind_of, _between_commas([mine])))][mine] = theirs
    entries: dict[str, str | list[str]] = {}
    for kind, members in kinds.items():
        rows = [_between_commas([key, *([each] if isinstance(each, str) else each)]) for key, each in members.items()]
        is_alike = len({tuple(map(kind_of, row)) for row in rows}) == 1
        if len(rows) > 1 and is_alike and all(len(set(map(numbers_in, row))) == 1 for row in rows):
            theirs = next(iter(members.values()))
            entries[kind] = kind_of(theirs) if isinstance(theirs, str) else list(map(kind_of, theirs))
        else:
            entries |= members
    return entries
