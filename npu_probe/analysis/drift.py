"""How far rounding has already moved the state that outlives a step: weights, optimizer state, caches."""

import math

from npu_probe.analysis.flow import Flow

_MARGIN = 4.0


class Drift:
    """One for each pair of ranks."""

    def __init__(self) -> None:
        self._errors: dict[str, float] = {}  # of each parameter or its gradient, whichever is larger
        self._gradient_scales: dict[str, float] = {}
        self._gradient_errors: dict[str, float] = {}
        self._carried = self._activations = Flow()

    def observe(self, name: str | None, flow: Flow) -> None:
        if name is not None:
            self._errors[name] = max(self._errors.get(name, 0.0), flow.error)

    def error_of(self, name: str) -> float:
        return self._errors.get(name, 0.0)

    def end_step(self, everything: Flow, activations: Flow) -> None:
        self._carried = _left_behind(self._carried, everything)
        self._activations = _left_behind(self._activations, activations)

    def flow(self, is_state: bool) -> Flow:
        """For a value that an earlier step may have left behind. State can hold gradients that are all rounding."""
        return self._carried if is_state else self._activations

    def allowance(self, name: str | None) -> float:
        """An optimizer that divides by the gradient's size turns an error e into one of about its root."""
        error = self._errors.get(name or "") or self._carried.noise
        return _MARGIN * max(error, math.sqrt(error))

    def worst_gradient(self, name: str, error: float) -> float:
        """An optimizer's state remembers the errors of earlier gradients."""
        self._gradient_errors[name] = max(self._gradient_errors.get(name, 0.0), error)
        return self._gradient_errors[name]

    def gradient_scale(self, name: str, arriving: float) -> float:
        """The norm of the largest gradient that has arrived at the parameter's module."""
        self._gradient_scales[name] = max(self._gradient_scales.get(name, 0.0), arriving)
        return self._gradient_scales[name]


def _left_behind(earlier: Flow, step: Flow) -> Flow:
    error = max(earlier.noise, step.noise)
    return Flow(error, error, flip=earlier.flip or step.flip, measured=error)
