"""The names and the order of the parameters that are monitored."""

import contextlib
from typing import NamedTuple

import torch
from torch import nn

from npu_probe.config import Config
from npu_probe.monitoring.adapters.base import Adapter
from npu_probe.monitoring.adapters.hooks import on_accumulated
from npu_probe.recording.naming import join
from npu_probe.recording.selection import Selection
from npu_probe.recording.shims import internals


class Entry(NamedTuple):
    name: str
    module: str
    selected: bool
    parameter: torch.Tensor  # held, so that its `id` stays its own


class Roster:
    def __init__(self, config: Config, adapter: Adapter) -> None:
        self.selection = Selection(config)
        self.position: dict[str, int] = {}  # in the model
        self.arrival: dict[str, int] = {}  # in the first backward pass
        self.strangers: list[str] = []  # the optimizer has them, and the model does not
        self._adapter = adapter
        self._entries: dict[int, Entry] = {}
        self._look()

    def _look(self) -> None:
        for path, module in self._adapter.modules():
            for name, parameter in internals.own_tensors(module)[0].items():
                if parameter is not None and id(parameter) not in self._entries:
                    self._add(parameter, join(path, name), path)

    def _add(self, parameter: torch.Tensor, name: str, module: str) -> None:
        self._entries[id(parameter)] = Entry(name, module, self.selection.choose(name, "").record, parameter)
        self.position.setdefault(name, len(self.position))

    def entry(self, parameter: torch.Tensor) -> Entry:
        if id(parameter) not in self._entries:
            self._look()  # the model may have grown, and FSDP swaps its parameters
        if id(parameter) not in self._entries:
            self.strangers.append(f"(parameter {len(self.strangers)})")
            self._add(parameter, self.strangers[-1], "")
        return self._entries[id(parameter)]

    def learn_backward_order(self, undo: contextlib.ExitStack) -> None:
        """A bad gradient flows on to earlier layers. The order in which a model declares them is only a hint."""

        def note(parameter: nn.Parameter) -> None:
            self.arrival.setdefault(self._entries[id(parameter)].name, len(self.arrival))

        parameters = (entry.parameter for entry in self._entries.values())
        on_accumulated((each for each in parameters if isinstance(each, nn.Parameter)), note, undo)

    def backward_rank(self, name: str) -> tuple[int, int]:
        return self.arrival.get(name, len(self.arrival)), -self.position.get(name, 0)
