"""`monitor`, and the Monitor that owns everything it installs."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from npu_probe.config import Config, MonitorOptions, make_config
from npu_probe.errors import ConfigError, ProbeError, warn
from npu_probe.monitoring.activations import choose_modules, follow_activations
from npu_probe.monitoring.adapters.base import Adapter, Scale
from npu_probe.monitoring.adapters.choice import adapter_for
from npu_probe.monitoring.aftermath import Aftermath
from npu_probe.monitoring.alerts import Watchdog
from npu_probe.monitoring.observer import IN_GRAPH, Observer
from npu_probe.monitoring.precision import Precision
from npu_probe.monitoring.readings import Later, StepReadings
from npu_probe.monitoring.roster import Roster
from npu_probe.recording.identity import identify, open_writer
from npu_probe.recording.probe import PathLike, as_models
from npu_probe.recording.shims import internals, patches
from npu_probe.recording.switch import Switch
from npu_probe.storage.format import Alert
from npu_probe.storage.writer import Writer
from npu_probe.summary import failures, streams

_FOR_CAPTURES = ("level", "task", "tensors", "phases", "token_range", "on_nonfinite", "watch")
_MOST_NOTES = 50
_MOST_STEPS_IN_FLIGHT = 16  # their summaries wait in the device's memory
_log = logging.getLogger("npu_probe")


class Monitor:
    """A running monitor. It records from its creation until `close`, which undoes all that it installed."""

    open_monitors: ClassVar[list[Monitor]] = []

    def __init__(
        self,
        config: Config,
        adapter: Adapter,
        on_alert: Callable[[Alert], object] | None = None,
        file: PathLike | None = None,
    ) -> None:
        assert config.monitor is not None
        self.config = config
        self.alerts: list[Alert] = []
        self.current_step = 0
        self._options = options = config.monitor
        self._adapter = adapter
        self._on_alert = on_alert
        self._enabled = config.enabled
        self._undo = contextlib.ExitStack()
        self._writer: Writer | None = None  # stays None on a rank that is not selected
        chosen, identity = choose_modules(options, adapter), identify()
        if identity.rank is not None and identity.rank not in config.ranks:
            if not any(rank in config.ranks for rank in range(identity.world_size)):
                warn(f"Nothing is recorded: `ranks` is {config.ranks}, and this run has {identity.world_size} rank(s).")
            return
        self._rank = identity.rank or 0
        self._roster = Roster(config, adapter)
        self._observer = Observer(options, self._roster, self._end_step, self.note)
        self._watchdog = Watchdog(options, self._rank, self._roster.backward_rank)
        self._switch = None if file is None else Switch(file, config, self._set_enabled)
        self._precision = Precision()
        self._ids = itertools.count()
        self._notes: set[str] = set()
        self._aftermath: Aftermath | None = None
        self._captures_left = options.capture_on_alert
        self._in_flight: threading.Semaphore | None = None  # once steps are finished on the writer's thread
        self._recorded_any = False
        self._writer = open_writer(config, identity)
        Monitor.open_monitors.append(self)
        atexit.register(self.close)
        try:
            self._first_backward = self._undo.enter_context(contextlib.ExitStack())
            self._roster.learn_backward_order(self._first_backward)
            self._precision.learn(adapter, self._first_backward)
            adapter.install(self._observer, self._undo)
            self._undo.callback(patches.before_graph_captures(self.flush))  # our thread's waits would end a capture
            if chosen:
                follow_activations(chosen, self._observer, self._undo)
        except BaseException:
            self.close()
            raise
        if not options.capture_on_alert:
            for name in (name for name in _FOR_CAPTURES if getattr(config, name) != getattr(Config, name)):
                self.note(f"Option `{name}` has no effect on the monitor, unless `capture_on_alert` is set.")
        self._open_step()

    def _set_enabled(self, enabled: bool) -> None:
        self._enabled = enabled

    def _open_step(self) -> None:
        step = self.current_step
        is_selected = step % self._options.interval == 0 and step in self.config.steps
        if is_selected and self._enabled and self._writer is not None and not self._writer.failed:
            self._observer.readings = StepReadings(step)

    @internals.hide_from_dynamo(callees_too=True)
    def _end_step(self, skipped: bool | torch.Tensor, loss_scale: Scale) -> None:
        if self._writer is None:
            return
        self._first_backward.close()
        self._end_aftermath()
        alerts = self._hand_over(self._writer, skipped, loss_scale)
        failures.raise_held()
        self.current_step += 1
        if self._switch is not None:
            self._switch.look()
        self._open_step()
        if alerts and self._captures_left:
            self._begin_aftermath()
        if self._on_alert is not None:
            for alert in alerts:
                self._on_alert(alert)

    def _hand_over(self, writer: Writer, skipped: bool | torch.Tensor, loss_scale: Scale) -> list[Alert]:
        """Only an alert that the run must act on is worth waiting for the device."""
        readings, self._observer.readings = self._observer.readings, None
        if readings is None:
            return []
        if streams.is_capturing_anywhere():
            self.note(IN_GRAPH, lost=True)
            return []
        readings.computed_in = self._precision.dtype
        with internals.unobserved():
            outcome = Later(skipped), Later(loss_scale)
            on_host = readings.on_host and all(each.on_host for each in outcome)
            if self._in_flight is None and (on_host or self._on_alert is not None or self._captures_left):
                return self._finish(writer, readings, *outcome)
        in_flight = self._in_flight = self._in_flight or threading.Semaphore(_MOST_STEPS_IN_FLIGHT)
        in_flight.acquire()
        writer.put(lambda: self._finish(writer, readings, *outcome))
        writer.put(in_flight.release)
        return []

    def _finish(self, writer: Writer, readings: StepReadings, skipped: Later, loss_scale: Later) -> list[Alert]:
        try:
            readings.settle(skipped, loss_scale)
            for line in readings.lines(self._ids, self._roster.position) if readings.is_step else ():
                writer.put(line)
            self._recorded_any |= readings.is_step and bool(readings.recorded or readings.local)
            alerts = self._watchdog.judge(readings)
        except Exception as error:
            failures.hold(error)
            self.note(f"Steps are missing, because finishing one failed ({type(error).__name__}: {error}).", True)
            return []
        for alert in alerts:
            self.alerts.append(alert)
            writer.index(alert)
            _log.warning("npu_probe: %s alert at %s", alert.kind, alert)
        return alerts

    def _begin_aftermath(self) -> None:
        self._captures_left -= 1
        try:
            self._aftermath = Aftermath(self.config, self._adapter, self.current_step, self._rank)
        except ProbeError as error:
            self.note(f"Step {self.current_step} is not captured after the alert. {error}")
        else:
            _log.warning("npu_probe: capturing step %d in %s", self.current_step, self._aftermath.config.dump_path)

    def _end_aftermath(self) -> None:
        if self._aftermath is not None:
            self._aftermath.close()
            self._aftermath = None

    def note(self, message: str, lost: bool = False) -> None:
        """Say once, to the user and in the dump, what is not recorded. `lost` marks the dump as incomplete."""
        if message not in self._notes and len(self._notes) < _MOST_NOTES and self._writer is not None:
            self._notes.add(message)
            self._writer.note(message, lost)
            warn(message)

    def flush(self) -> None:
        """Wait until every finished step is on disk, and its alerts are in `alerts`."""
        if self._writer is not None:
            self._writer.flush()  # steps that waited for the device become lines
            self._writer.flush()

    def close(self) -> None:
        """Finish the dump and remove every hook. A second call does nothing."""
        if (writer := self._writer) is None:
            return
        try:
            self._end_aftermath()
            readings = self._observer.readings
            if readings is not None and any(each.quantity == "grad" for each in readings.recorded):
                self._hand_over(writer, False, 1.0)  # the update raised, or another optimizer was still to come
            elif "nonfinite" in self._options.alerts and self._enabled and not writer.failed:
                # A NaN may have stopped the run before its update, or come after the last recorded step.
                self._observer.readings = readings = readings or StepReadings(self.current_step)
                readings.is_step = False
                self._observer.at_rest(self._adapter.at_rest)
                self._hand_over(writer, False, 1.0)
            self._undo.close()
            self.flush()
            self._report_gaps()
        finally:
            self._detach()
            writer.close()
        failures.raise_held()

    def _report_gaps(self) -> None:
        unmatched = ", ".join(self._roster.selection.unmatched())
        if unmatched:
            self.note(f"The {unmatched} matched no parameter. Patterns are globs on whole names.")
        if strangers := self._roster.strangers:
            self.note(f"The optimizer has {len(strangers)} parameter(s) that the model lacks: see {strangers[0]}.")
        if not self._recorded_any and not (self._writer is not None and self._writer.failed):
            cause = (
                f"no selected quantity was there in the {self.current_step} step(s) of the run, or none was selected"
            )
            cause = cause if self.current_step else "the optimizer made no step"
            self.note(f"Nothing was recorded in {self.config.dump_path}: {cause}.")

    def _detach(self) -> None:
        self._writer = self._observer.readings = None
        Monitor.open_monitors.remove(self)
        atexit.unregister(self.close)
        self._undo.close()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _leave_in_child() -> None:
    """A forked child inherits the hooks, but not the writer's thread."""
    for each in list(Monitor.open_monitors):
        each._detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


def monitor(
    model: nn.Module | Iterable[nn.Module],
    optimizer: Any = None,
    dump_path: PathLike | None = None,
    *,
    config: PathLike | None = None,
    on_alert: Callable[[Alert], object] | None = None,
    **options: Any,
) -> Monitor:
    """Record gradients and optimizer state at each update, until the block ends or the monitor is closed.

        with npu_probe.monitor(model, optimizer, "runs/m", interval=10):
            train()

    `model` is a module or a list of them. `on_alert` is called with each alert, and may raise to stop the run.
    docs/reference/monitor.md lists the options and the frameworks.
    """
    if (models := as_models(model)) is None:
        raise ConfigError("`model` cannot be None, because it gives the parameters their names.")
    if on_alert is not None and not callable(on_alert):
        raise ConfigError(f"`on_alert` cannot be {on_alert!r}. Give a function, or use capture_on_alert=True.")
    adapter = adapter_for(models, optimizer)
    own = {each.name: options.pop(each.name, None) for each in dataclasses.fields(MonitorOptions)}
    return Monitor(make_config(config, {**options, "dump_path": dump_path}, monitor=own), adapter, on_alert, config)
