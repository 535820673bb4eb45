"""Starts the monitor in a script that is not edited, once it has an optimizer and begins to train."""

import atexit
import contextlib
import gc
import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npu_probe.attach.endings import SigtermGuard, guard_exit
from npu_probe.attach.job import Job
from npu_probe.errors import warn
from npu_probe.monitoring.adapters.choice import FRAMEWORKS, adapter_for
from npu_probe.monitoring.monitor import Monitor
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import observe_module_calls, observe_new_optimizers


class MonitorTripwire:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._config = job.config()
        self._monitor: Monitor | None = None
        self._has_optimizer = self._started = False
        self._followed: set[int] = set()
        self._waiting = contextlib.ExitStack()

    def install(self) -> None:
        self._waiting.callback(observe_new_optimizers(self._note_optimizer))
        self._waiting.callback(observe_module_calls(self._observe))
        register_optimizer_step_pre_hook(self._before_update)
        SigtermGuard(self._finish).install()
        atexit.register(self._report_silence)

    def _note_optimizer(self) -> None:
        self._has_optimizer = True

    def _observe(self, original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._has_optimizer and not self._started and torch.is_grad_enabled() and _trainable(module):
            ours = nn.Module.__call__
            self._start()
            if nn.Module.__call__ is not ours:  # so that the monitor sees this call too
                return nn.Module.__call__(module, *args, **kwargs)
        return original(module, *args, **kwargs)

    @internals.hide_from_dynamo(callees_too=True)
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not self._started:  # the model ran inside a compiled function
            self._start()
        elif self._monitor is not None and id(optimizer) not in self._followed:
            self._followed.add(id(optimizer))
            self._monitor.note(f"A {type(optimizer).__name__} that was made after training began is not monitored.")

    def _start(self) -> None:
        self._started = True
        self._waiting.close()
        if Monitor.open_monitors:  # the script has its own
            return
        gc.collect()  # an optimizer that was dropped may still hang in a cycle
        alive = gc.get_objects()
        # `type`, because `isinstance` would wake lazy proxies.
        optimizers = [each for each in alive if issubclass(type(each), Optimizer)]
        models = _roots([each for each in alive if issubclass(type(each), nn.Module)])
        optimizer = next((found for each in FRAMEWORKS if (found := each.outermost(alive)) is not None), None)
        if optimizer is None:
            optimizer, models = optimizers, _owners(models, optimizers)
        if optimizers:
            self._followed = set(map(id, optimizers))
            self._monitor = Monitor(self._job.config(), adapter_for(models, optimizer), file=self._job.file)
            guard_exit(self._finish)
        else:
            self._started = False

    def _finish(self, cause: str) -> None:
        if self._monitor is not None:
            self._monitor.close()

    def _report_silence(self) -> None:
        dump = self._config.dump_path
        if self._job.first_pid == os.getpid() and not self._started and not any(dump.glob("*/run.json")):
            warn(f"Nothing was recorded in {dump}: the monitor follows an optimizer, and no selected process used one.")


def _trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _roots(modules: list[nn.Module]) -> list[nn.Module]:
    built = [module for module in modules if "_modules" in vars(module) and not internals.is_compiler_graph(module)]
    children = {id(child) for module in built for child in module.children()}
    return [module for module in built if id(module) not in children and _trainable(module)]


def _owners(models: list[nn.Module], optimizers: list[Optimizer]) -> list[nn.Module]:
    """The fewest models that name the optimizers' parameters. The largest is first, so that names are stable."""
    unnamed = {id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    owners = []
    for model in sorted(models, key=lambda each: (-sum(p.numel() for p in each.parameters()), type(each).__name__)):
        if named := unnamed.intersection(map(id, model.parameters())):
            owners.append(model)
            unnamed -= named
    return owners or [nn.Module()]
