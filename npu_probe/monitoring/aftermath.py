"""Captures the step after an alert in full."""

import dataclasses

from torch import nn

from npu_probe.config import Config
from npu_probe.config.values import Numbers
from npu_probe.monitoring.adapters.base import Adapter
from npu_probe.recording.probe import Probe


class Aftermath(Probe):
    def __init__(self, monitored: Config, adapter: Adapter, step: int, rank: int) -> None:
        self.first_step = step
        config = dataclasses.replace(
            monitored,
            dump_path=monitored.dump_path / "alerts" / f"step{step}",
            monitor=None,
            torchair=None,
            steps=Numbers(),
            ranks=Numbers(((rank, rank),)),  # the others may have had no alert
            include=(),
            exclude=(),
            step_on="manual",
            enabled=True,
        )
        super().__init__(config, _roots(adapter))


def _roots(adapter: Adapter) -> list[nn.Module]:
    modules = [module for _, module in adapter.modules()]
    inner = {id(below) for module in modules for child in module.children() for below in child.modules()}
    return [module for module in modules if id(module) not in inner]
