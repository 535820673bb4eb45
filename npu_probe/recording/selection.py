"""Applies `include`, `exclude` and `tensors` to module paths and operator names, and `skip_inside` to the stack."""

import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from types import FrameType
from typing import Any, NamedTuple

from npu_probe.config import Config
from npu_probe.short_path import with_shared_slots
from npu_probe.storage.format import CallLine


class Choice(NamedTuple):
    record: bool
    save: bool
    any_size: bool  # `max_tensor_bytes` does not apply, as for a call that `tensors` names

    def for_parameters(self) -> "Choice":
        """The gradient of a parameter is measured at any size, as the parameter is."""
        return Choice(self.record, self.save, True)


@with_shared_slots
class Selection:
    """A pattern that matches a module also matches everything inside it."""

    __slots__ = ("_choices", "_config", "_for_all", "_matched", "_patterns")

    def __init__(self, config: Config) -> None:
        self._config = config
        self._patterns = {"include": config.include, "exclude": config.exclude, "tensors": config.tensors}
        self._matched: set[tuple[str, str]] = set()
        self._choices: dict[tuple[str, str], Choice] = {}
        self._for_all = None if any(self._patterns.values()) else Choice(True, config.task == "tensor", False)

    def choose(self, module: str, op: str) -> Choice:
        choice = self._for_all or self._choices.get((module, op))
        if choice is None:
            names = _spellings(module, op)
            included, excluded, named = (self._matches(option, names) for option in self._patterns)
            record = (included or not self._config.include) and not excluded
            choice = self._choices[module, op] = Choice(record, named or self._config.task == "tensor", named)
        return choice

    def unmatched(self) -> list[str]:
        return [
            f"{option} pattern {pattern!r}"
            for option, patterns in self._patterns.items()
            for pattern in patterns
            if (option, pattern) not in self._matched
        ]

    def _matches(self, option: str, names: list[str]) -> bool:
        hits = {(option, pattern) for pattern in self._patterns[option] if matches(pattern, names)}
        self._matched |= hits
        return bool(hits)


class SkippedFunctions:
    """The Python functions that `skip_inside` names."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._patterns = patterns
        self._is_named: dict[str, bool] = {}

    def are_running(self) -> bool:
        """Whether this thread is inside one."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            name = frame.f_code.co_name
            if name not in self._is_named:
                self._is_named[name] = any(matches(pattern, [name]) for pattern in self._patterns)
            if self._is_named[name]:
                return True
            frame = frame.f_back
        return False

    @property
    def have_run(self) -> bool:
        return any(self._is_named.values())


def matches(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def names_call(pattern: str, call: CallLine[Any]) -> bool:
    """`mm` is that operator anywhere, and `layers.0.mlp:mm` only in that module."""
    module, op = ["*", *re.split("(?<!:):(?!:)", pattern, maxsplit=1)][-2:]
    return matches(op, _spellings("", call.op)[1:]) and matches(module, _spellings(call.module, "")[:-1])


def _spellings(module: str, op: str) -> list[str]:
    parts = module.split(".")
    names = [".".join(parts[: end + 1]) for end in range(len(parts))] + [op]
    if op.count(".") == 2:
        namespace, name, _ = op.split(".")
        names += [f"{namespace}.{name}", f"{namespace}::{name}", name]
    return names
