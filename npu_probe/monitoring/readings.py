"""What was measured in one step, and the lines that it becomes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch

from npu_probe.recording.values.readable import FREED, is_ordinary, make_readable, shape_of
from npu_probe.storage import format as fmt
from npu_probe.storage.format import CallLine, Line, Shard, StepEnd, StepStart, ValueLine
from npu_probe.summary.layout import is_freed
from npu_probe.summary.measure import PendingSummary, Placement, summarize
from npu_probe.summary.model import Summary, sketch_vector
from npu_probe.summary.transfer import fetch, snapshot

_PHASE_AND_ROLE = {
    "activation": ("forward", "activation"),
    "activation_grad": ("backward", "gradient"),
    "local_grad": ("backward", "gradient"),
    "grad": ("backward", "gradient"),
    "param": ("optimizer", "parameter"),
}
_STILL_SCALED = ("local_grad", "activation_grad")


class Later:
    """A few numbers as they are now. Reading them waits for the device, so it may be left to the writer's thread."""

    def __init__(self, numbers: float | torch.Tensor) -> None:
        tensor = numbers if isinstance(numbers, torch.Tensor) else torch.tensor(float(numbers), device="cpu")
        self.on_host = tensor.is_cpu
        self._dtype = np.int64 if tensor.dtype is torch.int64 else np.float32
        self._bytes = snapshot(tensor if tensor.dtype is torch.int64 else tensor.float())

    def read(self) -> list[float]:
        numbers: list[float] = self._bytes.wait().view(self._dtype).tolist()
        return numbers


class Reading(msgspec.Struct, gc=False):
    name: str  # of the parameter, or of the module for an activation
    module: str
    quantity: str
    line: ValueLine
    pending: PendingSummary | None = None
    scale: Later | None = None  # still to be divided out
    histogram: Later | None = None

    @property
    def is_nonfinite(self) -> bool:
        summary = self.line.summary
        return summary is not None and bool(summary.nan_count or summary.inf_count)

    @property
    def norm(self) -> float | None:
        """Over all elements, unlike the summary's."""
        summary = self.line.summary
        if summary is None:
            return None
        return math.nan if summary.nan_count else math.inf if summary.inf_count else summary.norm


def measure(name: str, module: str, quantity: str, tensor: torch.Tensor, shard: Shard | None) -> Reading:
    """Call under `unobserved`."""
    line = ValueLine(0, shape_of(tensor), str(tensor.dtype).removeprefix("torch."), str(tensor.device))
    reading = Reading(name, module, quantity, line)
    if not is_ordinary(tensor):
        readable = make_readable(tensor)
        line.reason, shard = readable.reason, shard or readable.shard
        if readable.tensor is None:
            line.status = fmt.SKIPPED
            return reading
        tensor, line.shape = readable.tensor, tuple(readable.tensor.shape)
    line.shard = shard
    if is_freed(tensor):
        line.status, line.reason = fmt.SKIPPED, FREED
        return reading
    is_cut = shard is not None and shard.kind in ("box", "flat") and tensor.numel()
    summary = summarize(tensor, _placement(shard) if shard is not None and is_cut else None)
    if isinstance(summary, Summary):
        line.summary = summary
    else:
        reading.pending = summary
    return reading


def _placement(shard: Shard) -> Placement:
    return Placement((math.prod(shard.global_shape),) if shard.kind == "flat" else shard.global_shape, shard.offsets)


@dataclass
class StepReadings:
    step: int
    recorded: list[Reading] = field(default_factory=list)
    local: dict[str, Reading] = field(default_factory=dict)
    unclipped: dict[str, Reading] = field(default_factory=dict)
    # For alerts alone: gradients that are not recorded, and parameters as they were before the update.
    unrecorded: list[Reading] = field(default_factory=list)
    discarded: list[Reading] = field(default_factory=list)  # gradients that were clipped, and then replaced
    is_step: bool = True  # and not the last look, which gets no records
    skipped: bool = False
    loss_scale: float = 1.0
    computed_in: str | None = None

    def _all(self) -> list[Reading]:
        return [*self.local.values(), *self.recorded, *self.unclipped.values(), *self.unrecorded, *self.discarded]

    @property
    def on_host(self) -> bool:
        return all(reading.pending is None for reading in self._all())

    def settle(self, skipped: Later, loss_scale: Later) -> None:
        """Waits for the device, and divides scales out."""
        readings = self._all()
        waiting = [(reading.line, reading.pending) for reading in readings if reading.pending is not None]
        for (line, _), summary in zip(waiting, fetch([pending for _, pending in waiting]), strict=True):
            line.summary = summary
        self.skipped, self.loss_scale = bool(skipped.read()[0]), loss_scale.read()[0]
        scales = {each: each.read()[0] for each in {reading.scale for reading in readings} if each is not None}
        for reading in readings:
            scale = self.loss_scale if reading.quantity in _STILL_SCALED else 1.0
            scale = scale if reading.scale is None else scales[reading.scale]
            if scale not in (0, 1) and reading.line.summary is not None:
                reading.line.summary = _divided(reading.line.summary, scale)

    def lines(self, ids: Iterator[int], position: dict[str, int]) -> Iterator[Line]:
        """`position` is the order of the model's parameters."""
        flags = (fmt.SKIPPED_STEP,) if self.skipped else ()
        activations = [reading for reading in self.recorded if reading.quantity.startswith("activation")]
        others = [*self.local.values(), *(each for each in self.recorded if not each.quantity.startswith("activation"))]
        quantities = {name: index for index, name in enumerate(dict.fromkeys(each.quantity for each in others))}
        others.sort(key=lambda reading: (quantities[reading.quantity], position[reading.name]))
        yield StepStart(self.step)
        for index, reading in enumerate((*activations, *others)):
            phase, role = _PHASE_AND_ROLE.get(reading.quantity, ("optimizer", "buffer"))
            reading.line.id = number = next(ids)
            call = CallLine[int](number, "metric", phase, reading.module, reading.quantity, flags=flags)
            call.name, call.outputs = f"{reading.name}:{reading.quantity}", [("output", number, role, False)]
            if index == 0 and self.computed_in is not None:
                call.returned["computed_in"] = self.computed_in
            if role == "gradient" and self.loss_scale != 1:
                call.returned["loss_scale"] = fmt.encode_float(self.loss_scale)
            unclipped = self.unclipped.get(reading.name) if reading.quantity == "grad" else None
            if unclipped is not None and unclipped.norm is not None:
                call.returned["norm_before_clipping"] = fmt.encode_float(unclipped.norm)
            if reading.histogram is not None:
                call.returned["histogram"] = reading.histogram.read()
            yield reading.line
            yield call
        yield StepEnd(self.step)


def _divided(summary: Summary, scale: float) -> Summary:
    linear = ("min", "max", "mean", "norm", "sketch_norm")
    divided = {name: value / scale for name in linear if (value := getattr(summary, name)) is not None}
    sketch = sketch_vector(summary)
    return msgspec.structs.replace(
        summary,
        **divided,
        sketch=None if sketch is None else (sketch / scale).astype("<f4").tobytes(),
        fingerprint=None,
        reason="the loss scale was divided out of the statistics, so there is no fingerprint",
    )
