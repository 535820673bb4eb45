"""Groups of operators that the analysis treats alike."""

import functools

from npu_probe.storage.records import Record

# They move, cast or allocate data, and compute nothing. Runs in different dtypes or layouts differ in these.
_TRANSPARENT = {
    *("alias", "as_strided", "clone", "contiguous", "copy", "detach", "expand", "flatten", "lift_fresh", "permute"),
    *("reshape", "reshape_alias", "squeeze", "t", "to", "to_copy", "transpose", "type_as", "unsafe_view"),
    *("unsqueeze", "view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("convert_element_type", "npu_dtype_cast", "npu_format_cast"),
}


@functools.cache
def base_name(op: str) -> str:
    """`aten._foreach_add_.List` and `aten.add.Tensor` are both `add`."""
    parts = op.split(".")
    return parts[1].strip("_").removeprefix("foreach_") if len(parts) == 3 else op


def is_transparent(record: Record) -> bool:
    return record.kind == "op" and base_name(record.op) in _TRANSPARENT
