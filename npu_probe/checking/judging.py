"""Judges one call, and names the cause of a failure."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import torch

from npu_probe.checking import operators
from npu_probe.checking.calls import (
    OperatorCall,
    Tensors,
    dtype_name,
    evaluate,
    is_inexact,
    is_own_reference,
    run,
    settled,
    widened,
)
from npu_probe.checking.forms import wrong_form
from npu_probe.checking.latitude import FREE, Latitude, Precision
from npu_probe.checking.outcome import Outcome, UncheckedError, first_line
from npu_probe.checking.references import is_shipped, reference_of
from npu_probe.checking.tolerance import GROSS, Deviation, WrongElements, perturbed, unit_of, working_unit
from npu_probe.storage.geometry import extent, is_dense, is_row_major

_MOST_TRIALS = 8
_ALLOWED_UNMEASURED = 4  # units, for the repro script of a result whose form is wrong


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
        if isinstance(error, NotImplementedError) or is_shipped(call.op):  # ours is not the user's to mend
            return Outcome("unchecked", "not_covered", f"its reference does not cover this call ({error})"), {}
        return Outcome("unchecked", "bad_reference", f"its reference failed ({first_line(error)})"), {}


class _Trial:
    """The runs of the reference that judge one call."""

    def __init__(self, call: OperatorCall, unit: float) -> None:
        self._call, self._unit = call, unit
        self._family = operators.family(call.op)
        self._has_reference = reference_of(call.op) is not None
        self._is_exact = operators.is_exact(call.op) and not self._has_reference
        self._in_float64 = self._family not in operators.OWN_DTYPE
        self._inputs = widened(call.inputs) if self._in_float64 else call.inputs
        self._latitudes: dict[str, Latitude] = {}

    def judge(self) -> tuple[Outcome, Tensors]:
        call = self._call
        evaluated = evaluate(call, self._inputs, self._in_float64)
        self._latitudes = {path: each for path, each in evaluated.items() if isinstance(each, Latitude)}
        results = settled(call, evaluated)
        actual, expected = self._specified(call.outputs), self._specified(results)
        if self._has_reference and actual.keys().isdisjoint(expected):
            raise ValueError(f"it returned no tensor that fits {', '.join(call.outputs)}")
        if form := wrong_form(call, actual, expected, lambda: self._on_cpu):
            allowed = _ALLOWED_UNMEASURED * self._unit
            return Outcome("failed", form.cause, form.detail, form.path, None, allowed, dtype=form.dtype), results
        actual |= {path: each.blanked(actual[path]) for path, each in self._latitudes.items()}
        results |= {path + FREE: free for path, each in self._latitudes.items() if (free := each.free) is not None}
        self._actual, self._expected = self._comparable(actual), self._comparable(expected)
        deviations = {
            path: Deviation(each, self._expected[path], self._unit_for(path, each.dtype))
            for path, each in self._actual.items()
            if path in self._expected and each.numel()
        }
        if deviations and all(map(self._is_undefined, deviations)):
            raise UncheckedError("not_covered", "no element of its result is defined for these arguments")
        failing = self._failing(deviations)
        unsettled = [path for path, each in deviations.items() if path in failing or each.is_undecided()]
        on_cpu = self._comparable(self._on_cpu) if unsettled else {}
        for path in unsettled:
            if path in on_cpu:
                deviations[path].add_cpu_result(on_cpu[path])
            if deviations[path].fails():
                return self._failure(path, deviations[path]), results
        if is_own_reference(call.op):
            raise UncheckedError("own_reference", "it agrees with itself in float64, which does not show it right")
        if any(deviations[path].is_undecided() for path in unsettled):
            raise UncheckedError("ill_conditioned", "it is far off, but rounding its inputs once changes it as much")
        left_off = ", ".join(path for path, each in actual.items() if path not in expected and each.numel())
        cause = "as_on_cpu" if failing else "partial" if left_off else ""
        if not deviations:
            return Outcome("passed", cause, left_off), results
        path = failing[0] if failing else max(deviations, key=lambda each: deviations[each].sensitivity)
        return _outcome("passed", cause, left_off, path, deviations[path]), results

    def _precision(self, path: str) -> Precision:
        return self._latitudes[path].precision if path in self._latitudes else "own" if self._is_exact else "working"

    def _unit_for(self, path: str, dtype: torch.dtype) -> float:
        return {"working": self._unit, "own": unit_of(dtype), "exact": 0.0}[self._precision(path)]

    def _is_undefined(self, path: str) -> bool:
        undefined = self._latitudes[path].undefined if path in self._latitudes else None
        return undefined is not None and bool(undefined.all())

    @functools.cached_property
    def _on_cpu(self) -> Tensors:
        """The results of torch's CPU kernel in the recorded dtypes. Empty if there is no such kernel."""
        try:
            return {} if self._has_reference else self._specified(run(self._call, self._call.inputs, in_float64=False))
        except RuntimeError:
            return {}

    def _failing(self, deviations: dict[str, Deviation]) -> list[str]:
        """The results that fail. One perturbed run gives the sensitivity, and more are made to be sure of a failure."""
        can_change = self._in_float64 and any(map(is_inexact, self._inputs.values()))
        if not can_change or "working" not in map(self._precision, deviations):
            return [path for path, each in deviations.items() if each.fails()]
        generator = torch.Generator().manual_seed(0)
        failing = list(deviations)
        for _ in range(_MOST_TRIALS):
            results = self._comparable(run(self._call, perturbed(self._inputs, self._unit, generator)))
            for path in failing:
                # An integer of aten's says something about exact inputs. A custom operator may have rounded first.
                may_change = self._has_reference or not deviations[path].is_discrete
                may_change &= self._precision(path) == "working"
                if may_change and path in results and results[path].shape == self._actual[path].shape:
                    deviations[path].add_perturbed(results[path])
            failing = [path for path in failing if deviations[path].fails()]
            if not failing:
                break
        return failing

    def _specified(self, results: Tensors) -> Tensors:
        """The results that every backend must give."""
        op, arguments = self._call.op, self._call.arguments
        return {path: each for path, each in results.items() if not operators.is_unspecified(op, path, arguments)}

    def _comparable(self, results: Tensors) -> Tensors:
        """The results, with each index replaced by the element that it chooses: of tied elements, any is right."""
        call, family = self._call, self._family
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
            if family in ("topk", "sort"):  # a tie does not let them choose one element twice
                ordered, order = positions.sort(dim)
                repeats = ordered.diff(dim=dim, prepend=ordered.narrow(dim, 0, min(1, ordered.shape[dim])) - 1) == 0
                inside &= ~torch.zeros_like(repeats).scatter(dim, order, repeats)
            results[path] = chosen.double().where(inside, math.nan)
        if call.arguments.get("sorted") is False:
            return {path: each.sort(dim or 0).values for path, each in results.items()}
        return results

    def _failure(self, path: str, deviation: Deviation) -> Outcome:
        call, actual, expected = self._call, self._actual[path], self._expected[path]
        dtype, wrong = dtype_name(call.outputs[path].dtype), deviation.wrong_elements()
        strided = [name for name, each in call.inputs.items() if _is_strided(each, call.strides[name])]
        layouts = ", ".join(f"{name} {list(call.inputs[name].shape)} by {list(call.strides[name])}" for name in strided)
        if strided and self._ignores_strides(path, strided):
            cause = "noncontiguous"
            detail = f"it ignores strides: the result is that of reading {layouts} as contiguous"
        elif deviation.nonfinite and not is_inexact(call.outputs[path]):
            cause, detail = "elements", f"{deviation.nonfinite:,} indices in {path} are out of range or repeated"
        elif deviation.nonfinite:
            index = _index(deviation.first_nonfinite, actual)
            at = tuple(index[: actual.dim()])
            cause = "nonfinite"
            detail = (
                f"{deviation.nonfinite:,} elements of {path} differ in NaN or infinity: "
                f"at {index} it has {actual[at].item():.6g}, and the reference {expected[at].item():.6g}"
            )
        elif (factor := self._factor(actual, expected, deviation)) is not None:
            cause, detail = "scale", f"{path} is {factor:.6g} times the reference"
        elif wrong is not None and (not deviation.is_off_overall or _make_up_the_error(wrong, actual)):
            index = _index(wrong.worst, actual)
            cause = "elements"
            detail = f"{wrong.number:,} of {actual.numel():,} elements of {path} are wrong, as at {index}"
        elif deviation.error < GROSS:
            cause = "precision"
            detail = (
                f"{path} is {deviation.error / deviation.allowed:.3g} times further off than {dtype} allows, "
                "as when a kernel accumulates in low precision or approximates"
            )
        else:
            cause, detail = "computation", f"{path} is far from the reference"
            if strided:
                cause, detail = "noncontiguous", f"{detail}, and an input is not contiguous (strides: {layouts})"
        worst = (wrong.worst, wrong.bound) if wrong is not None and cause == "elements" else None
        return _outcome("failed", cause, detail, path, deviation, worst)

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
            if wrong < min(GROSS, right / 8):
                return True
        return False

    def _factor(self, actual: torch.Tensor, expected: torch.Tensor, deviation: Deviation) -> float | None:
        if not actual.is_floating_point() or actual.numel() < 8 or not deviation.is_off_overall:
            return None
        factor = float((actual.double() * expected).sum() / expected.square().sum())
        rest = Deviation(actual, expected * factor, self._unit).error if math.isfinite(factor) else math.inf
        return factor if rest <= min(deviation.allowed, deviation.error / 10) else None


def _make_up_the_error(wrong: WrongElements, actual: torch.Tensor) -> bool:
    """Whether they are a small part of the result, and the rest is nearly right."""
    return wrong.share > 0.95 and wrong.number * 4 <= actual.numel()


def _is_strided(tensor: torch.Tensor, stride: tuple[int, ...]) -> bool:
    return len(stride) == tensor.dim() and tensor.numel() > 0 and not is_row_major(tensor.shape, stride)


def _index(flat: int, tensor: torch.Tensor) -> list[int]:
    """The index of an element. That of a complex tensor ends with 0 or 1, for the real or the imaginary part."""
    shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape) or (1,)
    return [int(each) for each in torch.unravel_index(torch.tensor(flat), shape)]


def _outcome(
    state: Literal["passed", "failed"],
    cause: str,
    detail: str,
    path: str,
    deviation: Deviation,
    worst: tuple[int, float] | None = None,
) -> Outcome:
    error, allowed, sensitivity = (
        float(f"{each:.4g}") if math.isfinite(each) else None
        for each in (deviation.error, deviation.allowed, deviation.sensitivity)
    )
    return Outcome(state, cause, detail, path, error, allowed or 0.0, sensitivity or 0.0, worst)
