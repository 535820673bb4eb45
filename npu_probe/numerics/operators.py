"""What each operator is: the kinds of computation that rules are written for. Operators are given by name."""

import functools
import re
from collections.abc import Mapping
from typing import Any

# They move, cast or allocate data, and compute nothing. Runs in different dtypes or layouts differ in these.
_ALLOCATING = re.compile(r"(new_)?empty(_like|_strided|_with_\w+)?|\w+_get_(max_)?workspace")
_CASTING = {"to", "to_copy", "type_as", "convert_element_type", "npu_dtype_cast", "npu_dtype_cast_backward"}
_MOVING = {
    *("alias", "as_strided", "clone", "contiguous", "copy", "detach", "expand", "flatten", "lift_fresh", "permute"),
    *("reshape", "reshape_alias", "squeeze", "t", "transpose", "unsafe_view", "unsqueeze", "view", "npu_format_cast"),
}
# Each result is a sum of products of two operands, perhaps with scales and a bias.
MATRIX_PRODUCTS = {
    *("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "mv", "addmv", "dot", "grouped_mm"),
    *("npu_grouped_matmul", "npu_quant_matmul"),
}
_SCALED_SUMS = {"addbmm", "addmm", "addmv", "addr", "baddbmm"}
# The smallest error in an input can move an element of the result by a whole step. A quantiser that also returns its
# scale is not listed, since that result would get the same allowance.
STEPPING = {
    *("sign", "sgn", "round", "floor", "ceil", "trunc", "remainder", "fmod"),
    "fake_quantize_per_tensor_affine_cachemask",
    *("threshold_backward", "hardtanh_backward", "leaky_relu_backward", "hardswish_backward", "hardsigmoid_backward"),
    *("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward", "prelu_kernel_backward"),
}
# Each is a formula of its own, however close two of them come on large inputs.
ACTIVATIONS = {"relu", "leaky_relu", "gelu", "silu", "mish", "elu", "celu", "softplus", "hardswish"}
_LOSS_SCALING = {"amp_foreach_non_finite_check_and_unscale", "amp_update_scale"}
_BUILT_IN = ("aten.", "prims.", "npu.", "atb.", "Tensor.", "Torch.")


@functools.cache
def base_name(op: str) -> str:
    """The bare name: `aten._foreach_add_.List` and `aten.add.Tensor` are `add`, as is msprobe's `Tensor.__add__`."""
    parts = op.split(".")
    is_operator = len(parts) == 3 or (len(parts) == 2 and op[0].isupper())
    return parts[1].strip("_").removeprefix("foreach_") if is_operator else op


def is_built_in(op: str) -> bool:
    """Whether its name says what it does. A user's operator may be called anything."""
    return op.startswith(_BUILT_IN) or op == base_name(op)


@functools.cache
def only_moves(op: str) -> bool:
    """Whether it views, copies, casts or allocates, and computes nothing."""
    return allocates(op) or (is_built_in(op) and base_name(op) in _MOVING | _CASTING)


def multiplies(op: str) -> bool:
    """Whether its result is proportional to each of its operands."""
    return base_name(op) in ("mul", "mm", "bmm", "matmul", "matmul_backward") and is_built_in(op)


@functools.cache
def allocates(op: str) -> bool:
    """Whether it only returns new memory, as `empty` does, and torch_npu's getters of workspaces."""
    return is_built_in(op) and _ALLOCATING.fullmatch(base_name(op)) is not None


def casts(op: str) -> bool:
    return is_built_in(op) and base_name(op) in _CASTING


@functools.cache
def reads_only_shape(op: str) -> bool:
    """Whether its tensor argument gives it no more than a shape, a dtype or a device."""
    name = base_name(op)
    return is_built_in(op) and (name.endswith("_like") or name.startswith("new_"))


def adds_scaled_self(op: str) -> bool:
    """Whether it computes `beta * self + ...`, so that with `beta=0` its `self` gives only a shape."""
    return base_name(op) in _SCALED_SUMS


def scales_loss(op: str) -> bool:
    """Whether it is one of GradScaler's own."""
    return base_name(op) in _LOSS_SCALING


def drops_out(arguments: Mapping[str, Any]) -> bool:
    """Whether an attention with these arguments drops weights at random. torch_npu's names the share that it keeps."""
    return bool(arguments.get("dropout_p")) or arguments.get("keep_prob", 1) != 1


@functools.cache
def attends(op: str) -> bool:
    """Whether it is a fused attention, or the softmax of one that is written out."""
    return "attention" in op or base_name(op) in ("softmax", "safe_softmax")
