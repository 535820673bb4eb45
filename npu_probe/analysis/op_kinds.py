"""Groups of operators that the analysis treats alike."""

import functools

from npu_probe.storage.format import REGION
from npu_probe.storage.records import Record, Value

# They move, cast or allocate data, and compute nothing. Runs in different dtypes or layouts differ in these.
_TRANSPARENT = {
    *("alias", "as_strided", "clone", "contiguous", "copy", "detach", "expand", "flatten", "lift_fresh", "permute"),
    *("reshape", "reshape_alias", "squeeze", "t", "to", "to_copy", "transpose", "type_as", "unsafe_view"),
    *("unsqueeze", "view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("convert_element_type", "npu_dtype_cast", "npu_format_cast"),
}
# Elementwise or selecting, with no cancellation and no pole: a relative error passes through much as it is.
_GENTLE = _TRANSPARENT | {"mul", "neg", "silu", "gelu", "relu", "mish", "sigmoid", "tanh", "slice", "split"}
_SCALED_SUMS = {"addbmm", "addmm", "addmv", "addr", "baddbmm"}
_CURVES = {"exp", "erf", "tanh"}  # with one of these, a sum or quotient is an activation function written out


@functools.cache
def base_name(op: str) -> str:
    """`aten._foreach_add_.List` and `aten.add.Tensor` are both `add`, and so is msprobe's `Tensor.__add__`."""
    parts = op.split(".")
    is_operator = len(parts) == 3 or (len(parts) == 2 and op[0].isupper())
    return parts[1].strip("_").removeprefix("foreach_") if is_operator else op


def is_transparent(record: Record) -> bool:
    return record.line.kind == "op" and _only_moves(record.line.op)


@functools.cache
def _only_moves(op: str) -> bool:
    """A user's operator may be called anything."""
    return base_name(op) in _TRANSPARENT and (
        op.startswith(("aten.", "prims.", "npu.", "Tensor.", "Torch.")) or op == base_name(op)
    )


def inputs_read(record: Record) -> list[Value]:
    """With `beta=0`, `self` gives only a shape, and is often memory from `empty`."""
    if record.line.arguments.get("beta") == 0 and base_name(record.op) in _SCALED_SUMS:
        return [value for value in record.inputs if value.path != "self"]
    return record.inputs


def is_gentle(record: Record) -> bool:
    if record.op != REGION:
        return base_name(record.op) in _GENTLE
    names = set(map(base_name, record.arguments.get("operators", [REGION])))
    return names <= (_GENTLE | _CURVES | {"add", "div"} if names & _CURVES else _GENTLE)
