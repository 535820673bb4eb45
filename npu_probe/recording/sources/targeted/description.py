"""Checks the description of a fused kernel against its arguments, and works out its graph."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import torch

from npu_probe.config.values import nearest
from npu_probe.errors import ConfigError
from npu_probe.recording.values.memory import geometry_of
from npu_probe.recording.values.readable import is_ordinary

_KEYS = ("name", "op", "inputs", "outputs")
_EXAMPLE = '{"name": "up", "op": "MatMul", "inputs": {"x": 0, "w": 1}, "outputs": {"h": 2}}'


@dataclass(eq=False)
class Logical:
    """One content of an argument. An argument that is changed in place has two."""

    name: str
    position: int
    producer: str | None = None
    consumers: list[str] = field(default_factory=list)
    overwritten_by: str | None = None

    @property
    def role(self) -> str:
        return "input" if self.producer is None else "intermediate" if self.consumers else "output"

    def as_json(self) -> dict[str, Any]:
        own = {"name": self.name, "position": self.position, "role": self.role}
        return own | {"producer": self.producer, "consumers": self.consumers}


class Stage(NamedTuple):
    name: str
    op: str
    inputs: dict[str, Logical]
    outputs: dict[str, Logical]


class Description:
    def __init__(self, kernel: str, stages: object, args: object) -> None:
        self.stages: list[Stage] = []
        self.tensors: list[Logical] = []
        self._where = f"Kernel {kernel!r}"
        self._positions: dict[str, int] = {}
        self._held: dict[Hashable, Logical] = {}  # what each argument's memory holds by now
        if not isinstance(args, list | tuple):
            raise self._error(f"`args` cannot be this {type(args).__name__}. Give the launch's arguments as a list.")
        if not isinstance(stages, list | tuple) or not stages:
            raise self._error(f"`stages` must be a list of one or more dicts, such as {_EXAMPLE}.")
        self.args: Sequence[Any] = args
        for number, stage in enumerate(stages):
            label = stage.get("name", number) if isinstance(stage, Mapping) else number
            self._where = f"Kernel {kernel!r}, stage {label!r}"
            self._add(stage)
        self.unused = [position for position in range(len(args)) if position not in self._positions.values()]

    def _error(self, text: str) -> ConfigError:
        return ConfigError(f"{self._where}: {text}")

    def _add(self, given: object) -> None:
        if not isinstance(given, Mapping):
            raise self._error(f"a stage cannot be this {type(given).__name__}. Give a dict such as {_EXAMPLE}.")
        for key in given.keys() - set(_KEYS):
            raise self._error(f"unknown key {key!r}. {nearest(key, _KEYS)}")
        name, op = given.get("name"), given.get("op")
        if not (isinstance(name, str) and isinstance(op, str) and name and op and given.get("outputs")):
            raise self._error(f"it needs a `name`, an `op` and `outputs`, as in {_EXAMPLE}.")
        if any(name == stage.name for stage in self.stages):
            raise self._error("an earlier stage has this name too. Give each its own.")
        inputs = {tensor: self._read(name, tensor, at) for tensor, at in self._bindings(given.get("inputs", ()))}
        outputs = {tensor: self._write(name, tensor, at) for tensor, at in self._bindings(given["outputs"])}
        self.stages.append(Stage(name, op, inputs, outputs))

    def _bindings(self, ports: object) -> list[tuple[str, int]]:
        if not isinstance(ports, Mapping | list | tuple):
            raise self._error(f"{ports!r} must be a dict from names to positions in `args`, or a list of positions.")
        pairs = list(ports.items()) if isinstance(ports, Mapping) else [(f"arg{each}", each) for each in ports]
        for name, position in pairs:
            if not isinstance(name, str) or not name:
                raise self._error(f"{name!r} is no name of a tensor. Write names as keys, and positions as values.")
            if (
                not isinstance(position, Integral)
                or isinstance(position, bool)
                or not 0 <= int(position) < len(self.args)
            ):
                shown = "a tensor" if isinstance(position, torch.Tensor) else repr(position)
                raise self._error(
                    f"{name!r} is bound to {shown}, which is no position among the {len(self.args)} arguments. "
                    "Count them from 0."
                )
            if not isinstance(argument := self.args[int(position)], torch.Tensor):
                raise self._error(
                    f"{name!r} is bound to argument {position}, which is no tensor but {type(argument).__name__}. "
                    "Check the position, or leave it out."
                )
            if (known := self._positions.setdefault(name, int(position))) != position:
                raise self._error(f"{name!r} is bound to argument {position}, and before to {known}. Rename one.")
        return [(name, int(position)) for name, position in pairs]

    def _memory(self, position: int) -> Hashable:
        """A kernel that works in place may be given one buffer twice."""
        tensor = self.args[position]
        return (id(tensor.untyped_storage()), geometry_of(tensor)) if is_ordinary(tensor) else id(tensor)

    def _read(self, stage: str, name: str, position: int) -> Logical:
        held = self._held.get(self._memory(position)) or self._hold(Logical(name, position))
        if stage not in held.consumers:
            held.consumers.append(stage)
        return held

    def _write(self, stage: str, name: str, position: int) -> Logical:
        if (earlier := self._held.get(self._memory(position))) is not None:
            if earlier.name == name and stage not in earlier.consumers:
                first = f"written by {earlier.producer!r}" if earlier.producer else f"read by {earlier.consumers[0]!r}"
                raise self._error(
                    f"it writes {name!r}, which is {first} before. List the stages in the order in which they run; "
                    "if the memory is used again, give the new content another name."
                )
            earlier.overwritten_by = stage
        return self._hold(Logical(name, position, stage))

    def _hold(self, tensor: Logical) -> Logical:
        self.tensors.append(tensor)
        self._held[self._memory(tensor.position)] = tensor
        return tensor
