"""Checks the form of a call's results: their number, their shapes and their dtypes."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from npu_probe.checking import operators
from npu_probe.checking.calls import OperatorCall, Tensors, dtype_name, is_inexact, requested_dtype, wide
from npu_probe.checking.references import reference_of


class WrongForm(NamedTuple):
    cause: str  # "count", "shape" or "dtype"
    path: str
    detail: str
    dtype: str = ""  # the right one, if that is what is wrong


def wrong_form(
    call: OperatorCall, actual: Tensors, expected: Tensors, on_cpu: Callable[[], Tensors]
) -> WrongForm | None:
    """The first result of another form than the reference's. `on_cpu` gives torch's own in the recorded dtypes."""
    has_reference = reference_of(call.op) is not None
    for path in expected:
        if path not in actual:
            return WrongForm("count", path, f"it returned no {path}, which the reference gives")
    for path, result in actual.items():
        if path not in expected:
            if has_reference and not operators.returns_list(call.op):
                continue  # a reference may leave off a result that it cannot give
            return WrongForm("count", path, f"it returned {path}, which the reference does not give")
        if result.shape != expected[path].shape:
            shapes = f"{list(result.shape)}, and the reference gives {list(expected[path].shape)}"
            return WrongForm("shape", path, f"{path} has the shape {shapes}")
        if path in call.inputs:
            continue  # written in place, so the caller chose its dtype
        if has_reference:  # it computes in float64, so only its integers and booleans tell a dtype
            right = result.dtype if is_inexact(expected[path]) else expected[path].dtype
        else:
            right = _aten_dtype(call, path, expected[path], on_cpu)
        if result.dtype != right:
            detail = f"{path} is {dtype_name(result.dtype)}, and should be {dtype_name(right)}"
            return WrongForm("dtype", path, detail, str(right))
    return None


def _aten_dtype(call: OperatorCall, path: str, expected: torch.Tensor, on_cpu: Callable[[], Tensors]) -> torch.dtype:
    """The dtype that a result should have. The CPU kernel is asked only if the inputs do not settle it."""
    dtype = call.outputs[path].dtype
    if not is_inexact(expected):
        return expected.dtype
    requested = requested_dtype(call)
    given = {requested} if requested else {each.dtype for each in call.inputs.values() if is_inexact(each)}
    is_same_kind = wide(dtype) == wide(expected.dtype)
    follows_default = not given  # the dump does not hold torch's default dtype
    is_widened = dtype == torch.float32 and operators.is_saved_statistic(call.op, path)
    follows_inputs = given == {dtype} and not operators.is_logsumexp_of_attention(call.op, path)
    if is_same_kind and (follows_inputs or follows_default or is_widened):
        return dtype
    if path in on_cpu():
        return on_cpu()[path].dtype
    return dtype if is_same_kind else expected.dtype
