"""How far rounding has already moved the state that outlives a step: weights, optimizer state, caches."""

import math

from npu_probe.analysis.flow import Flow

_MARGIN = 4.0


class Drift:
    """One for each pair of ranks."""

    def __init__(self) -> None:
        self._errors: dict[str, float] = {}  # of each parameter or its gradient, whichever is larger
        self._gradient_scales: dict[str, float] = {}
        self._carried = Flow()

    def observe(self, name: str | None, flow: Flow) -> None:
        if name is not None:
            self._errors[name] = max(self._errors.get(name, 0.0), flow.error)

    def end_step(self, largest: Flow) -> None:
        error = max(self._carried.noise, largest.noise)
        self._carried = Flow(error, error, flip=self._carried.flip or largest.flip)

    def flow(self) -> Flow:
        """For a value that an earlier step has left behind."""
        return self._carried

    def allowance(self, name: str | None) -> float:
        """An optimizer that divides by the gradient's size turns an error e into one of about its root."""
        return _MARGIN * math.sqrt(self._errors.get(name or "") or self._carried.noise)

    def gradient_scale(self, name: str, arriving: float) -> float:
        """The norm of the largest gradient that has arrived at the parameter's module."""
        self._gradient_scales[name] = max(self._gradient_scales.get(name, 0.0), arriving)
        return self._gradient_scales[name]
