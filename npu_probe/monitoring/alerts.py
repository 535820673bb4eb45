"""Decides whether a step deserves an alert, and which parameter went wrong first.

docs/reference/monitor.md gives the rules.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from npu_probe.config import MonitorOptions
from npu_probe.monitoring.readings import Reading, StepReadings
from npu_probe.storage.format import Alert

WINDOW = 50  # recorded steps in a baseline
LEAST_HISTORY = 5
OVER_PEAK = 3.0  # a spike also tops the window's largest norm by this, so that a bursty gradient raises none
NEGLIGIBLE = 1e-4  # of the whole gradient's norm: what is zero in theory is noise in practice
VANISHED = 1e-4  # of the window's smallest norm
LEADING = 0.25  # of the largest growth: a parameter that grew less is not the origin
PATIENCE = 3  # steps, for a shard or a tensor below FEW elements, which may be zero by chance
FEW = 16
MOST_SKIPS = 50


class _Spike(NamedTuple):
    reading: Reading
    norm: float
    baseline: float


class _History:
    def __init__(self) -> None:
        self.norms: deque[float] = deque(maxlen=WINDOW)
        self.spiking = False
        self.silent_steps: list[int] = []


class Watchdog:
    """A condition that lasts raises one alert, when it begins."""

    def __init__(self, options: MonitorOptions, rank: int, backward_rank: Callable[[str], Any]) -> None:
        self._kinds = options.alerts
        self._spike_factor = options.spike_factor
        self._rank = rank
        self._backward_rank = backward_rank
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._was_nonfinite = False
        self._skipped_steps = 0

    def judge(self, readings: StepReadings) -> list[Alert]:
        by_quantity: defaultdict[str, list[Reading]] = defaultdict(list)
        for reading in (*readings.recorded, *readings.local.values()):
            by_quantity[reading.quantity].append(reading)
        for reading in readings.unrecorded:
            by_quantity["earlier_param" if reading.quantity == "param" else reading.quantity].append(reading)
        by_quantity["unclipped"] = [readings.unclipped.get(each.name, each) for each in by_quantity["grad"]]
        by_quantity["discarded"] = list(readings.discarded)
        for quantity in ("discarded", "unclipped", "grad", "local_grad"):
            by_quantity[quantity].sort(key=lambda reading: self._backward_rank(reading.name))
        alerts = self._nonfinite(readings, by_quantity)
        gradients = by_quantity["unclipped"]
        if readings.is_step and not readings.skipped and not any(reading.is_nonfinite for reading in gradients):
            alerts += self._sizes(readings.step, gradients)
        return [alert for alert in alerts if alert.kind in self._kinds]

    def _nonfinite(self, readings: StepReadings, by_quantity: dict[str, list[Reading]]) -> list[Alert]:
        self._skipped_steps = self._skipped_steps + 1 if readings.skipped else 0
        is_overflow = readings.skipped and readings.loss_scale > 1 and self._skipped_steps < MOST_SKIPS
        gradients = () if is_overflow else ("discarded", "unclipped", "grad", "local_grad", "activation_grad")
        was_nonfinite, self._was_nonfinite = self._was_nonfinite, False
        for quantity in ("earlier_param", "activation", *gradients, "exp_avg", "exp_avg_sq", "update", "param"):
            # A mask's -inf is a proper activation.
            bad = [
                r for r in by_quantity[quantity] if r.is_nonfinite and (quantity != "activation" or r.norm != math.inf)
            ]
            if bad:
                self._was_nonfinite = True
                return [] if was_nonfinite else [self._explain(readings, quantity, bad, by_quantity)]
        return []

    def _explain(
        self, readings: StepReadings, quantity: str, bad: list[Reading], by_quantity: dict[str, list[Reading]]
    ) -> Alert:
        summary = bad[0].line.summary
        assert summary is not None
        counts = ((summary.nan_count, "NaN"), (summary.inf_count, "infinite"))
        detail = f"has {' and '.join(f'{count:,} {what}' for count, what in counts if count)} element(s)"
        local = by_quantity["local_grad"]
        inherited = quantity == "grad" or (
            quantity == "unclipped" and bool(local) and not any(reading.is_nonfinite for reading in local)
        )
        if inherited:
            detail += ", which came with the reduction or the clipping: look at the other ranks"
        elif not readings.is_step:
            detail += " when the monitor closes"
        elif quantity == "discarded":
            detail += ", in an iteration that was left without an update"
        elif quantity == "earlier_param":
            detail += " before the update"
        elif quantity == "unclipped" and len(bad) == len(by_quantity[quantity]) > 1:
            detail += "; so has every gradient, so look at the forward pass and the loss"
        if readings.skipped:
            detail += f"; {self._skipped_steps} update(s) in a row were skipped, at loss scale {readings.loss_scale:g}"
        others = len({reading.name for reading in bad}) - 1
        return Alert("nonfinite", bad[0].name, bad[0].quantity, readings.step, self._rank, detail, others, inherited)

    def _sizes(self, step: int, gradients: Sequence[Reading]) -> list[Alert]:
        norms = [(reading, norm) for reading in gradients if (norm := reading.norm) is not None]
        floor = NEGLIGIBLE * math.hypot(*(norm for _, norm in norms))
        spikes: list[_Spike] = []
        vanished: list[Alert] = []
        for reading, norm in norms:
            history = self._histories[reading.name]
            if (baseline := self._baseline_if_spike(history, norm, floor)) and not history.spiking:
                spikes.append(_Spike(reading, norm, baseline))
            elif (alert := self._vanished(history, reading, norm, step)) is not None:
                vanished.append(alert)
            if not history.silent_steps and (history.spiking or not baseline):  # a lone spike leaves no trace
                history.norms.append(norm)
            history.spiking = bool(baseline)
        if vanished:
            vanished[0].others = len(vanished) - 1
        return ([self._first_spike(step, spikes)] if spikes else []) + vanished[:1]

    def _baseline_if_spike(self, history: _History, norm: float, floor: float) -> float | None:
        if len(history.norms) < LEAST_HISTORY or norm <= max(floor, OVER_PEAK * max(history.norms)):
            return None
        nonzero = [each for each in history.norms if each]
        if len(nonzero) < LEAST_HISTORY:
            return None
        baseline = statistics.median(nonzero)
        return baseline if norm > self._spike_factor * baseline else None

    def _first_spike(self, step: int, spikes: list[_Spike]) -> Alert:
        largest = max(spike.norm / spike.baseline for spike in spikes)
        reading, norm, baseline = next(each for each in spikes if each.norm / each.baseline >= LEADING * largest)
        detail = f"has norm {norm:.3g}, {norm / baseline:,.0f} times its recent median of {baseline:.3g}"
        return Alert("spike", reading.name, "grad", step, self._rank, detail, len(spikes) - 1)

    def _vanished(self, history: _History, reading: Reading, norm: float, step: int) -> Alert | None:
        if len(history.norms) < LEAST_HISTORY or norm >= VANISHED * min(history.norms):
            if history.silent_steps:  # it came back, so zero is normal here
                history.norms.append(0.0)
            history.silent_steps.clear()
            return None
        history.silent_steps.append(step)
        is_whole = reading.line.shard is None and math.prod(reading.line.shape) >= FEW
        if not is_whole and len(history.silent_steps) < PATIENCE:
            return None
        first, history.silent_steps = history.silent_steps[0], []
        detail = f"has norm {norm:.3g}, after a recent median of {statistics.median(history.norms):.3g}"
        return Alert("vanished", reading.name, "grad", first, self._rank, detail)
