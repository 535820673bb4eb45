"""Judges one call, and names the cause of a failure."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from npu_probe.checking import operators
from npu_probe.checking.calls import OperatorCall, Tensors, is_own_reference, run, widened
from npu_probe.checking.outcome import Outcome, UncheckedError, first_line
from npu_probe.checking.references import reference_of
from npu_probe.checking.tolerance import Deviation, is_inexact, perturbed, working_unit
from npu_probe.storage.geometry import extent, is_dense, is_row_major

_MOST_TRIALS = 8
_HOPELESS = 0.5  # where this much error is allowed, a pass would mean nothing
_GROSS = 0.25  # beyond this, an error is no matter of precision
_LARGE = 2**20  # elements; an exact result from so many is a copy or a lookup, and not worth perturbing


def judge(call: OperatorCall, flags: Mapping[str, Any]) -> tuple[Outcome, Tensors]:
    """The outcome, and the reference's results. `flags` are the run's settings that affect numerics."""
    try:
        return _Trial(call, working_unit(call, flags)).judge()
    except UncheckedError as error:
        return error.outcome, {}
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error) or "bad_alloc" in str(error):
            return Outcome("unchecked", "too_large", "its replay needs more memory than it may have"), {}
        if reference_of(call.op) is None or is_own_reference(call.op):
            return Outcome("unchecked", "no_kernel", f"it does not run in float64 on the CPU ({first_line(error)})"), {}
        if isinstance(error, NotImplementedError):
            return Outcome("unchecked", "not_covered", f"its reference does not cover this call ({error})"), {}
        return Outcome("unchecked", "bad_reference", f"its reference failed ({first_line(error)})"), {}


class _Trial:
    def __init__(self, call: OperatorCall, unit: float) -> None:
        self._call, self._unit = call, unit
        self._family = operators.family(call.op)
        self._in_float64 = self._family not in operators.OWN_DTYPE
        self._inputs = widened(call.inputs) if self._in_float64 else call.inputs

    def judge(self) -> tuple[Outcome, Tensors]:
        call = self._call
        results = run(call, self._inputs, self._in_float64)
        first = next(iter(call.outputs))
        if first in results and results[first].shape != call.outputs[first].shape:
            shapes = f"{list(call.outputs[first].shape)}, and the reference gives {list(results[first].shape)}"
            return Outcome("failed", "shape", f"{first} has the shape {shapes}", first), results
        self._actual, self._expected = self._comparable(call.outputs), self._comparable(results)
        deviations = {
            path: Deviation(actual, self._expected[path], self._unit)
            for path, actual in self._actual.items()
            if path in self._expected and actual.shape == self._expected[path].shape and actual.numel()
        }
        if not deviations:
            raise ValueError(f"it returned no tensor that fits {', '.join(call.outputs)}")
        failing = self._failing(deviations)
        for path in failing:
            if not self._is_as_on_cpu(path, deviations[path]):
                return self._failure(path, deviations[path]), results
        if is_own_reference(call.op):
            raise UncheckedError("own_reference", "it agrees with itself in float64, which does not show it right")
        if all(deviation.allowed > _HOPELESS and not deviation.is_plain_rounding for deviation in deviations.values()):
            raise UncheckedError("ill_conditioned", "rounding its inputs once changes its result beyond recognition")
        path = failing[0] if failing else max(deviations, key=lambda each: deviations[each].sensitivity)
        return _outcome("passed", "as_on_cpu" if failing else "", "", path, deviations[path]), results

    def _failing(self, deviations: dict[str, Deviation]) -> list[str]:
        """One perturbed run gives the sensitivity. More are made only to be sure of a failure."""
        if (
            not any(deviation.error for deviation in deviations.values())
            and sum(map(torch.numel, self._inputs.values())) > _LARGE
        ):
            return [path for path, deviation in deviations.items() if deviation.fails()]
        generator = torch.Generator().manual_seed(0)
        failing = list(deviations)
        for _ in range(_MOST_TRIALS if self._in_float64 and any(map(is_inexact, self._inputs.values())) else 0):
            results = self._comparable(run(self._call, perturbed(self._inputs, self._unit, generator)))
            for path in failing:
                if path in results and results[path].shape == self._actual[path].shape:
                    deviations[path].show(results[path])
            failing = [path for path in failing if deviations[path].fails()]
            if not failing:
                break
        return [path for path in failing if deviations[path].fails()]

    def _comparable(self, results: Tensors) -> Tensors:
        """Without what a backend is free to choose."""
        call, family = self._call, self._family
        if family in operators.PRIVATE_SECOND_RESULT:
            return {path: each for path, each in results.items() if path != "output.1"}
        if family not in operators.POSITIONS or "self" not in self._inputs or "backward" in call.op:
            return results
        source, dim = self._inputs["self"], call.arguments.get("dim", operators.POSITIONS[family])
        results = dict(results)
        for path in results.keys() & ({"output"} if family.startswith("arg") else {"output.1", "indices"}):
            positions = results[path]
            if dim is None or not source.dim():
                source, positions, dim = source.flatten(), positions.flatten(), 0
            positions = positions if positions.dim() == source.dim() else positions.unsqueeze(dim)
            inside = (positions >= 0) & (positions < source.shape[dim])
            chosen = source.gather(dim, positions.long() * inside)
            results[path] = chosen.double().where(inside, math.nan)
        if call.arguments.get("sorted") is False:
            return {path: each.sort(dim or 0).values for path, each in results.items()}
        return results

    def _is_as_on_cpu(self, path: str, deviation: Deviation) -> bool:
        """Some of torch's own kernels round more than once. A backend that does no worse is not at fault."""
        if reference_of(self._call.op) is not None or deviation.nonfinite:
            return False
        try:
            own = self._comparable(run(self._call, self._call.inputs, in_float64=False))[path]
        except RuntimeError:
            return False
        if deviation.is_discrete:
            return torch.equal(own, self._actual[path])
        return deviation.error <= min(_GROSS, 2 * Deviation(own, self._expected[path], self._unit).error)

    def _failure(self, path: str, deviation: Deviation) -> Outcome:
        call, actual, expected = self._call, self._actual[path], self._expected[path]
        dtype = str(call.outputs[path].dtype).removeprefix("torch.")
        count, worst = deviation.outliers()
        strided = [name for name, each in call.inputs.items() if _is_strided(each, call.strides[name])]
        layouts = ", ".join(f"{name} {list(call.inputs[name].shape)} by {list(call.strides[name])}" for name in strided)
        if strided and self._ignores_strides(path, strided):
            cause, detail = (
                "noncontiguous",
                f"it ignores strides: the result is that of reading {layouts} as contiguous",
            )
        elif deviation.nonfinite:
            cause, detail = (
                "nonfinite",
                f"{deviation.nonfinite:,} elements of {path} are NaN or infinite on one side only",
            )
        elif (factor := self._factor(actual, expected, deviation)) is not None:
            cause, detail = "scale", f"{path} is {factor:.6g} times the reference"
        elif worst is not None and (not deviation.is_off_overall or count * 10 < actual.numel() * deviation.error):
            index = [int(each) for each in torch.unravel_index(torch.tensor(worst[0]), _real_shape(actual))]
            cause, detail = "elements", f"{count:,} of {actual.numel():,} elements of {path} are wrong, as at {index}"
        elif deviation.error < _GROSS:
            cause = "precision"
            detail = (
                f"{path} is {deviation.error / deviation.allowed:.3g} times further off than {dtype} allows, "
                "as when a kernel accumulates in low precision or approximates"
            )
        else:
            cause, detail = "computation", f"{path} is far from the reference"
            if strided:
                cause, detail = "noncontiguous", f"{detail}, and an input is not contiguous (strides: {layouts})"
        return _outcome("failed", cause, detail, path, deviation, None if deviation.is_off_overall else worst)

    def _ignores_strides(self, path: str, strided: list[str]) -> bool:
        """Whether the reference gives the recorded result once it misreads the inputs whose memory we know in full."""
        misread = {}
        for name in strided:
            tensor, stride = self._inputs[name], self._call.strides[name]
            if is_dense(tensor.shape, stride):
                memory = tensor.new_empty(extent(tensor.shape, stride))
                memory.as_strided(tensor.shape, stride).copy_(tensor)
                misread[name] = memory.view(tensor.shape)
        for chosen in [misread] + [{name: each} for name, each in misread.items() if len(misread) > 1]:
            try:
                result = self._comparable(run(self._call, self._inputs | chosen, self._in_float64))[path]
            except (RuntimeError, IndexError):
                continue
            wrong, right = (
                Deviation(self._actual[path], each, self._unit).error for each in (result, self._expected[path])
            )
            if wrong < min(_GROSS, right / 8):
                return True
        return False

    def _factor(self, actual: torch.Tensor, expected: torch.Tensor, deviation: Deviation) -> float | None:
        if not actual.is_floating_point() or actual.numel() < 8 or not deviation.is_off_overall:
            return None
        factor = float((actual.double() * expected).sum() / expected.square().sum())
        rest = Deviation(actual, expected * factor, self._unit).error if math.isfinite(factor) else math.inf
        return factor if rest <= min(deviation.allowed, deviation.error / 10) else None


def _is_strided(tensor: torch.Tensor, stride: tuple[int, ...]) -> bool:
    return len(stride) == tensor.dim() and tensor.numel() > 0 and not is_row_major(tensor.shape, stride)


def _real_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape) or (1,)


def _outcome(
    state: Any, cause: str, detail: str, path: str, deviation: Deviation, worst: tuple[int, float] | None = None
) -> Outcome:
    error, allowed, sensitivity = (
        float(f"{each:.4g}") if math.isfinite(each) else None
        for each in (deviation.error, deviation.allowed, deviation.sensitivity)
    )
    return Outcome(state, cause, detail, path, error, allowed or 0.0, sensitivity or 0.0, worst)
