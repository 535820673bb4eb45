"""Measures what an adapter hands over."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from npu_probe.config import MonitorOptions
from npu_probe.monitoring import quantities
from npu_probe.monitoring.adapters.base import Part, Piece, Scale
from npu_probe.monitoring.readings import Later, Reading, StepReadings, measure
from npu_probe.monitoring.roster import Entry, Roster
from npu_probe.recording.shims import internals
from npu_probe.storage.format import Shard
from npu_probe.summary import failures, streams

_MOST_ACTIVATIONS = 100_000  # in one step: a long evaluation between two updates must not fill the memory
Held = TypeVar("Held", Part, Piece)

IN_GRAPH = "The monitor does not see what runs in a device graph."


class Observer:
    """The adapters' `Listener`."""

    def __init__(
        self,
        options: MonitorOptions,
        roster: Roster,
        finish: Callable[[bool | torch.Tensor, Scale], None],
        note: Callable[[str, bool], None],
    ) -> None:
        self.readings: StepReadings | None = None  # None in a step that is not recorded
        self._wanted = frozenset(options.quantities)
        self._alerts = bool(options.alerts)
        self._roster = roster
        self._finish = finish
        self._note = note

    def wants(self, quantity: str) -> bool:
        return quantity in self._wanted

    def warn(self, message: str) -> None:
        self._note(message, False)

    def end_step(self, skipped: bool | torch.Tensor = False, loss_scale: Scale = 1.0) -> None:
        self._finish(skipped, loss_scale)

    def activation(self, path: str, quantity: str, tensor: torch.Tensor) -> None:
        def read(readings: StepReadings) -> None:
            if len(readings.recorded) >= _MOST_ACTIVATIONS:
                self._note(f"Only the first {_MOST_ACTIVATIONS:,} activations of a step are recorded.", True)
            elif self._can_read(tensor):
                readings.recorded.append(measure(path, path, quantity, tensor, None))

        self._guarded("an activation", read)

    def before_reduction(self, gradients: Callable[[], Iterable[Part]]) -> None:
        def read(readings: StepReadings) -> None:
            for entry, part in self._selected(gradients):
                if self._alerts and entry.name in readings.local:  # a NaN may have been in that micro-batch alone
                    readings.unrecorded.append(readings.local[entry.name])
                readings.local[entry.name] = _measure(entry, "local_grad", part.tensor, part.shard)

        if self.wants("local_grad"):
            self._guarded("local gradients", read)

    def before_clipping(self, gradients: Callable[[], Iterable[Part]], scale: Scale = 1.0) -> None:
        def read(readings: StepReadings) -> None:
            divisor = Later(scale)
            for entry, part in self._selected(gradients):
                if self._alerts and entry.name in readings.unclipped:
                    readings.discarded.append(readings.unclipped[entry.name])
                readings.unclipped[entry.name] = _measure(entry, "grad", part.tensor, part.shard, divisor)

        if self._alerts or self.wants("grad"):
            self._guarded("gradients before clipping", read)

    def before_update(self, pieces: Callable[[], Iterable[Piece]], scale: Scale = 1.0) -> None:
        def read(readings: StepReadings) -> None:
            divisor, selected = Later(scale), list(self._selected(pieces))
            if self._alerts or self.wants("grad"):
                grads = [_measure(e, "grad", p.grad, p.shard, divisor) for e, p in selected if p.grad is not None]
                (readings.recorded if self.wants("grad") else readings.unrecorded).extend(grads)
                if any(grad.is_nonfinite for grad in grads):  # known only on the CPU; a parameter may be the cause
                    readings.unrecorded += [_measure(e, "param", p.master, p.shard) for e, p in selected]
            for entry, piece in selected if self.wants("sign_agreement") else ():
                if (agreement := quantities.sign_agreement(piece)) is not None:
                    readings.recorded.append(_measure(entry, "sign_agreement", agreement, quantities.shard_of(piece)))

        self._guarded("gradients", read)

    def at_rest(self, pieces: Callable[[], Iterable[Piece]]) -> None:
        def read(readings: StepReadings) -> None:
            for entry, piece in self._selected(pieces):
                held = {"param": piece.master, "grad": piece.grad}
                readings.unrecorded += [_measure(entry, q, t, piece.shard) for q, t in held.items() if t is not None]

        self._guarded("the last gradients", read)

    def after_update(self, pieces: Callable[[], Iterable[Piece]]) -> None:
        def read(readings: StepReadings) -> None:
            for entry, piece in self._selected(pieces):
                readings.recorded += self._state(entry, piece)

        self._guarded("the optimizer's state", read)

    def _state(self, entry: Entry, piece: Piece) -> Iterator[Reading]:
        for quantity in ("exp_avg", "exp_avg_sq"):
            if quantity in self._wanted and isinstance(moment := piece.state.get(quantity), torch.Tensor):
                yield _measure(entry, quantity, moment, piece.shard)
        for quantity, derive in (("update", quantities.update), ("ratio", quantities.ratio)):
            if quantity in self._wanted and (tensor := derive(piece)) is not None:
                reading = _measure(entry, quantity, tensor, quantities.shard_of(piece))
                reading.histogram = Later(quantities.histogram(tensor))
                yield reading
        if "param" in self._wanted:
            yield _measure(entry, "param", piece.master, piece.shard)

    def _selected(self, listing: Callable[[], Iterable[Held]]) -> Iterator[tuple[Entry, Held]]:
        for index, held in enumerate(listing()):
            if index == 0 and not self._can_read(held[1]):
                return
            if (entry := self._roster.entry(held.parameter)).selected:
                yield entry, held

    def _can_read(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu and streams.is_capturing(tensor.device):
            self._note(IN_GRAPH, True)
            return False
        return True

    @internals.hide_from_dynamo(callees_too=True)
    def _guarded(self, what: str, read: Callable[[StepReadings], None]) -> None:
        if self.readings is not None:
            try:
                with internals.unobserved():
                    read(self.readings)
            except Exception as error:
                if failures.is_device_failure(error):
                    self._note(failures.INCOMPLETE, True)
                    raise
                cause = f"{type(error).__name__}: {error}"
                self._note(f"Records are missing, because reading {what} failed ({cause}). The run goes on.", True)


def _measure(
    entry: Entry, quantity: str, tensor: torch.Tensor, shard: Shard | None, scale: Later | None = None
) -> Reading:
    reading = measure(entry.name, entry.module, quantity, tensor, shard)
    reading.scale = scale
    return reading
