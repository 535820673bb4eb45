"""A recorded call, and how to run it again on the CPU."""

import contextlib
import inspect
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from npu_probe.checking import operators
from npu_probe.checking.latitude import Latitude
from npu_probe.checking.outcome import UncheckedError
from npu_probe.checking.references import Reference, is_shipped, reference_of
from npu_probe.checking.shipped import call_shipped
from npu_probe.numerics.operators import drops_out
from npu_probe.storage.format import REGION

Tensors = dict[str, torch.Tensor]  # by argument path, such as `tensors.0` or `output.1`
Results = Mapping[str, torch.Tensor | Latitude]

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_NOT_KEPT = re.compile(r"<\w+>|.*\.\.\. \(\d+ in all, hash \w+\)", re.DOTALL)


@dataclass
class OperatorCall:
    """One recorded call of an operator. Its tensors are contiguous CPU copies in the recorded dtypes."""

    op: str
    inputs: Tensors
    arguments: dict[str, Any]  # what is not a tensor, as the dump holds it
    strides: dict[str, tuple[int, ...]]  # of the inputs, as the kernel got them
    outputs: Tensors
    device: str


def require_replayable(op: str, flags: tuple[str, ...], arguments: Mapping[str, Any], is_collective: bool) -> None:
    """Raise UncheckedError unless the operator is on the allow list, or the user has given a reference for it."""
    if is_collective:
        raise UncheckedError("collective", "collectives need the other ranks")
    if "raised" in flags:
        raise UncheckedError("raised", "it raised an error")
    if reference_of(op) is not None:
        return
    if "random" in flags and not _has_dropout_off(op, arguments):
        raise UncheckedError("random", "it is random")
    if op == REGION:
        raise UncheckedError("fused", "the operators in it have no records of their own")
    if not op.startswith("aten."):
        raise UncheckedError("no_reference", "it has no reference")
    if not operators.is_allowed(op):
        raise UncheckedError("not_allowed", "it is not among the tensor computations that may be replayed")


def _has_dropout_off(op: str, arguments: Mapping[str, Any]) -> bool:
    """Whether an operator that torch tags as random draws nothing with these arguments."""
    if "attention" in op:
        return not drops_out(arguments)
    return operators.family(op) == "dropout" and (arguments.get("train") is False or arguments.get("p") == 0)


def is_own_reference(op: str) -> bool:
    return operators.name_of(reference_of(op)) in (op, op.rpartition(".")[0])


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def requested_dtype(call: OperatorCall) -> torch.dtype | None:
    """The dtype that the call's arguments ask for, if they name one."""
    if call.arguments.get("half_to_float"):
        return torch.float32
    named = (vars(torch).get(str(value).removeprefix("torch.")) for value in call.arguments.values())
    return next((each for each in named if isinstance(each, torch.dtype)), None)


def widened(tensors: Tensors) -> Tensors:
    return {path: tensor.to(wide(tensor.dtype)) for path, tensor in tensors.items()}


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def run(call: OperatorCall, inputs: Tensors, in_float64: bool = True) -> Tensors:
    """The results for these inputs, which are left as they are."""
    return settled(call, evaluate(call, inputs, in_float64))


def settled(call: OperatorCall, results: Results) -> Tensors:
    """The results as tensors. Where several are right, it is the one most like the recorded result."""
    return {
        path: each.blanked(each.nearest(call.outputs.get(path, torch.empty(0)))) if isinstance(each, Latitude) else each
        for path, each in results.items()
    }


def evaluate(call: OperatorCall, inputs: Tensors, in_float64: bool = True) -> Results:
    """Call the operator or its reference, and name each result by its path."""
    reference = reference_of(call.op)
    inputs = {path: each.clone() if reference or path in call.outputs else each for path, each in inputs.items()}
    op = operators.find(call.op)
    schema = {each.name: each for each in operators.parameters(op)} if op else {}
    plain = {
        path: _decode(path, value, str(schema[path].real_type) if path in schema else "", in_float64)
        for path, value in call.arguments.items()
    }
    arguments = _nested({**inputs, **plain})
    if reference is None:
        if call.op.endswith("rms_norm.default") and arguments.get("eps") is None:  # its default follows the dtype
            arguments["eps"] = torch.finfo(torch.promote_types(call.inputs["input"].dtype, torch.float32)).eps
        if operators.family(call.op).startswith("fused_adam"):
            arguments |= {name: call.inputs[name] for name in operators.SCALER_ARGUMENTS if name in call.inputs}
        _require_indices_inside(call.op, arguments)
        is_grouped = in_float64 and operators.family(call.op) == "grouped_mm"
        result = _grouped_mm(arguments) if is_grouped else op(**arguments)
    elif is_shipped(call.op):
        result = call_shipped(reference, arguments)
        if isinstance(result, dict):  # it has named its results itself
            return {path: each for path, each in result.items() if path in call.outputs}
    else:
        result = _call_reference(reference, arguments, schema)
    written = {path: inputs[path] for path in call.outputs if path in inputs}
    returned = _flat(result, "output")
    if reference is not None and isinstance(result, torch.Tensor | Latitude) and len(call.outputs) == 1:
        return dict.fromkeys(call.outputs, result)
    if reference is not None and len(returned) == len(written) == len(call.outputs):  # the new values, in order
        return dict(zip(written, returned.values(), strict=True))
    handed_back = set(map(id, written.values()))
    return {**written, **{path: each for path, each in returned.items() if id(each) not in handed_back}}


def _grouped_mm(arguments: dict[str, Any]) -> torch.Tensor:
    """`aten._grouped_mm`, which mixtures of experts use and which has no float64 kernel."""
    a: torch.Tensor = arguments["self"]
    b: torch.Tensor = arguments["mat2"]
    if arguments.get("bias") is not None:
        raise UncheckedError("not_covered", "a bias is not covered")
    if a.dim() == b.dim() == 3:
        return a @ b
    spans = [slice(*span) for span in itertools.pairwise([0, *arguments["offs"].tolist()])]
    if a.dim() == b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if spans[-1].stop != (len(a) if a.dim() == 2 else b.shape[1]):
        raise UncheckedError("not_covered", "it leaves what follows the last group unwritten")
    if a.dim() == 2:
        return torch.cat([a[span] @ matrix for span, matrix in zip(spans, b, strict=True)])
    return torch.cat([matrix @ b[:, span] for span, matrix in zip(spans, a, strict=True)], 1)


def _decode(path: str, value: Any, kind: str, in_float64: bool) -> Any:
    if isinstance(value, list):
        members = [_decode(path, member, "", in_float64) for member in value]
        return complex(*members) if kind in ("number", "Optional[number]", "Tensor") else members
    if path in ("pin_memory", "non_blocking") or (path == "half_to_float" and in_float64):
        return False
    if not isinstance(value, str):
        return value
    if _NOT_KEPT.fullmatch(value):
        raise UncheckedError("argument", f"the dump does not hold all of the argument {path}")
    if "Device" in kind or path == "device":
        return torch.device("cpu")
    named = vars(torch).get(value.removeprefix("torch.")) if value.startswith("torch.") else None
    if isinstance(named, torch.dtype) and in_float64:
        return wide(named)
    return named if isinstance(named, _NAMED) else value


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    lists: dict[str, dict[str, Any]] = {}
    nested = {}
    for path, value in flat.items():
        name, _, rest = path.partition(".")
        nested[name] = value
        if rest:
            lists.setdefault(name, {})[rest] = value
    for name, members in lists.items():
        inner = _nested(members)
        nested[name] = [inner[index] for index in sorted(inner, key=int)]
    return nested


def _flat(result: Any, path: str) -> Results:
    if isinstance(result, list | tuple):
        return {key: each for index, item in enumerate(result) for key, each in _flat(item, f"{path}.{index}").items()}
    return {path: result} if isinstance(result, torch.Tensor | Latitude) else {}


def _call_reference(reference: Reference, given: dict[str, Any], schema: dict[str, Any]) -> Any:
    """Call it by name where the names fit, and else in order. A dump lacks arguments that have their default."""
    defaults = {name: each.default_value for name, each in schema.items() if each.has_default_value()}
    ordered = {name: given[name] for name in schema if name in given} | given
    full = {name: (defaults | given).get(name) for name in schema} | given
    by_name = {name: value for name, value in full.items() if name in schema and schema[name].kwarg_only}
    in_order = [value for name, value in full.items() if name not in by_name]
    forms: list[tuple[list[Any], dict[str, Any]]] = [([], full), ([], ordered), (in_order, by_name)]
    args, kwargs = next((form for form in forms if _fits(reference, *form)), ([*ordered.values()], {}))
    with torch.random.fork_rng(devices=[]):
        return reference(*args, **kwargs)


def _fits(function: Reference, args: list[Any], kwargs: dict[str, Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        inspect.signature(function).bind(*args, **kwargs)
        return True
    return False


def _require_indices_inside(op: str, arguments: dict[str, Any]) -> None:
    """Refuse indices out of range. These backward kernels trust them, and would write outside their result."""
    family = operators.family(op)
    if family == "embedding_dense":
        size = arguments["num_weights"]
    elif family in operators.POOLS and "indices" in arguments and "backward" in op:
        size = math.prod(arguments["self"].shape[-operators.POOLS[family] :])
    else:
        return
    if ((arguments["indices"] < 0) | (arguments["indices"] >= size)).any():
        raise UncheckedError("argument", "its indices lie outside the tensor")
