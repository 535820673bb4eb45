"""References of matrix products on an NPU: matmul's backward, and the quantised and the grouped product."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from npu_probe.checking.latitude import Latitude, fixed
from npu_probe.checking.shipped.limits import decline
from npu_probe.checking.shipped.number_formats import E8M0_BIAS, FORMATS, quantised, type_name

Tensors = Sequence[Tensor] | None

_MX_BLOCK = 32
_FP19 = 0xFFFFE000  # the bits of a float32 scale that the matrix unit keeps
_SCALED_SUM_ERROR = 2**-11  # of a product before it is rounded to int8: one rounding of those 19 bits
_ACTIVATIONS: dict[int | None, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys((None, 0), lambda x: x),
    1: torch.relu,
    2: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    4: lambda x: x * (1.702 * x).sigmoid(),
    5: torch.nn.functional.silu,
}


def matmul_backward(grad: Tensor, input: Tensor, other: Tensor, mask: Sequence[bool]) -> list[Latitude | None]:
    """The gradients of `input @ other`."""
    left, right = input, other
    if other.dim() == 1:
        right, grad = other[:, None], grad[..., None]
    if input.dim() == 1:
        left, grad = input[None], grad[..., None, :]
    # The gradient of a vector is a row, on either side.
    factors = (grad, right.mT), ((grad.mT, left) if other.dim() == 1 else (left.mT, grad))
    return [
        _gradient(*pair, operand.shape) if wanted else None
        for pair, operand, wanted in zip(factors, (input, other), mask, strict=True)
    ]


def _gradient(a: Tensor, b: Tensor, shape: torch.Size) -> Latitude:
    """`a @ b` as the gradient of an operand of this shape.

    torch_npu sums over some of the batch dimensions that were broadcast, and leaves the others to autograd. So any
    shape between the operand's and the whole product's is right.
    """
    whole = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def nearest(recorded: Tensor) -> Tensor:
        wanted = recorded.shape if _expands(shape, recorded.shape) and _expands(recorded.shape, whole) else shape
        *batch, row, column, depth = range(len(whole) + 1)
        sizes = (1,) * (len(whole) - len(wanted)) + tuple(wanted)
        kept = [dim for dim in batch if sizes[dim] == whole[dim]]
        left, right = batch[len(whole) - a.dim() :], batch[len(whole) - b.dim() :]
        product = torch.einsum(a, [*left, row, depth], b, [*right, depth, column], [*kept, row, column])
        return product.reshape(wanted)

    return Latitude(nearest)


def _expands(small: Sequence[int], large: Sequence[int]) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
) -> Latitude:
    output = "int8" if output_dtype is None else type_name(output_dtype)
    _require_plain([x1, x2], [x1_dtype, x2_dtype])
    decline({"an offset of a result that is not int8": offset is not None and output != "int8"})
    if scale.dtype == torch.int64:
        offset = ((scale >> 37 & 511) ^ 256) - 256  # `npu_trans_quant_param` packs it as a signed number of 9 bits
    elif scale.is_floating_point() and pertoken_scale is None and output not in ("bfloat16", "int32"):
        scale = scale.float().view(torch.int32).long()  # torch_npu packs it before the launch
    if _is_microscaled(scale, scale_dtype) and pertoken_scale is not None:
        product = _microscaled_product(x1, x2, pertoken_scale, scale) + (0 if bias is None else bias)
    elif pertoken_scale is not None and min(scale.dim(), pertoken_scale.dim()) > 1:
        rows, columns, depth = group_sizes or (0, 0, 0)
        decline({"scales of blocks without all three group_sizes": not (rows and columns and depth)})
        left, right = _by_blocks(x1, pertoken_scale, rows, depth), _by_blocks(x2, scale, depth, columns)
        product = left @ right + (0 if bias is None else bias)
    else:
        product = _scaled_product(x1, x2, bias, None if output == "int32" else scale, pertoken_scale)
    return _stored(product, output, offset)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: int | torch.dtype | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[Latitude]:
    """One product for each group: of the rows of `x`, or with `group_type=2`, as for a weight's gradient, its columns.

    Rows after the last group are not written. A mixture of experts leaves there the tokens of the other ranks.
    """
    output = type_name(x[0].dtype if output_dtype is None else output_dtype)
    is_joined, is_stacked = split_item in (2, 3), len(weight) == 1 and (weight[0].dim() == 3 or group_type == 2)
    spans = _spans(group_list, group_list_type)
    _require_plain([*x, *weight], [x_dtype, weight_dtype])
    decline(
        {
            f"act_type {act_type}": act_type not in _ACTIVATIONS,
            f"group_type {group_type}": group_type not in (None, -1, 0, 2),
            "group_type 2 with lists of tensors": group_type == 2 and not (is_joined and is_stacked and spans),
            "antiquant_scale of a weight that is not int8": antiquant_scale and weight[0].dtype != torch.int8,
            "per_token_scale with several tensors in x": per_token_scale and len(x) > 1,
            "a group_list that reaches beyond x": len(x) == 1
            and spans
            and spans[-1][1].stop > x[0].shape[group_type == 2],
        }
    )
    if len(x) > 1 or not spans:
        spans = [(group, slice(None)) for group in range(len(x))]

    def of_group(tensors: Tensors, group: int) -> Tensor | None:
        return None if not tensors else tensors[0][group] if is_stacked else tensors[group]

    def multiply(group: int, span: slice) -> Tensor:
        if group_type == 2:
            left, right = x[0][:, span], weight[0][span]
        else:
            left, right = x[group if len(x) > 1 else 0][span], weight[0][group] if is_stacked else weight[group]
        if (step := of_group(antiquant_scale, group)) is not None:
            decline({"antiquant_scale for groups of channels": step.dim() > 1 or not step.is_floating_point()})
            zero = of_group(antiquant_offset, group)
            right = (right + (0.0 if zero is None else zero)) * step
        added, columns = of_group(bias, group), None if output == "int32" else of_group(scale, group)
        rows = _token_scales(per_token_scale[0], x[0], group, span, len(spans), group_type) if per_token_scale else None
        if columns is not None and rows is not None and _is_microscaled(columns, scale_dtype):
            decline({"microscaling with group_type 2": group_type == 2})
            return _microscaled_product(left, right, rows, columns) + (0 if added is None else added)
        return _scaled_product(left, right, added, columns, rows)

    results = [_ACTIVATIONS[act_type](multiply(group, span)) for group, span in spans]
    if not is_joined:
        return [_stored(each, output) for each in results]
    if group_type == 2:
        return [_stored(torch.stack(results), output)]
    written, rows = torch.cat(results), sum(map(len, x))
    padded = torch.nn.functional.pad(written, (0, 0, 0, rows - len(written)))
    return [_stored(padded, output, undefined=(torch.arange(rows) >= len(written))[:, None])]


def _spans(group_list: Tensor | Sequence[int] | None, kind: int | None) -> list[tuple[int, slice]]:
    """Each group's number and range. The list holds running totals, sizes, or pairs of a number and a size."""
    entries = torch.as_tensor([] if group_list is None else group_list, dtype=torch.int64)
    decline({f"group_list_type {kind}": kind not in (None, 0, 1, 2)})
    groups, sizes = entries.T if kind == 2 else (torch.arange(len(entries)), entries)
    bounds = [0, *(sizes.cumsum(0) if kind else sizes).tolist()]
    decline({"a group of a negative size": bounds != sorted(bounds)})
    return [(group, slice(*span)) for group, span in zip(groups.tolist(), itertools.pairwise(bounds), strict=True)]


def _token_scales(scales: Tensor, x: Tensor, group: int, span: slice, groups: int, group_type: int | None) -> Tensor:
    """One group's part of `per_token_scale`, which has an entry for each row or, with 8-bit floats, for each group."""
    fits_groups = x.is_floating_point() and scales.numel() == groups
    decline({"as many rows as groups, so that per_token_scale may be of either": fits_groups and 1 < len(x) == groups})
    return scales[group] if fits_groups or group_type == 2 else scales[span]


def _require_plain(factors: Sequence[Tensor], codes: Sequence[int | None]) -> None:
    """Decline factors whose elements are not the numbers themselves. How those are packed depends on their strides."""
    names = {type_name(code) for code in codes if code is not None} - {"int8", "float8_e4m3fn", "float8_e5m2"}
    is_packed = any(each.dtype != torch.int8 and not each.is_floating_point() for each in factors)
    decline({"a factor of 4-bit numbers or of hifloat8": is_packed or names})


def _scaled_product(a: Tensor, b: Tensor, bias: Tensor | None, columns: Tensor | None, rows: Tensor | None) -> Tensor:
    """`a @ b` with a scale for each column and each row. An integer bias comes before them, a floating one after."""
    product = a.double() @ b.double()
    if bias is not None and not bias.is_floating_point():
        product, bias = product + bias, None
    if columns is not None:
        decline(
            {
                "a scale that is neither one number nor one for each column": columns.dtype == torch.uint8
                or math.prod(columns.shape[:-1]) != 1
                or columns.numel() not in (1, b.shape[-1]),
                "a floating bias with a packed scale": bias is not None and not columns.is_floating_point(),
            }
        )
        unpacked = columns if columns.is_floating_point() else (columns.long() & _FP19).int().view(torch.float32)
        product = product * unpacked.flatten()
    if rows is not None:
        is_odd = rows.dim() > 1 or rows.numel() not in (1, a.shape[-2])
        decline({"a token's scale that is neither one number nor one for each row": is_odd})
        product = product * rows.reshape(-1, 1)
    return product if bias is None else product + bias


def _is_microscaled(scale: Tensor, code: int | None) -> bool:
    """Without a code, by its pairs: a tensor of torch's own float8_e8m0fnu arrives here as its values."""
    return scale.dim() > 2 and scale.shape[-1] == 2 if code is None else type_name(code) == "float8_e8m0fnu"


def _microscaled_product(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    """The scales are [rows, depth / 64, 2] and [depth / 64, columns, 2]."""
    pairs = -(-a.shape[-1] // (2 * _MX_BLOCK))
    fits = of_a.shape[-3:] == (a.shape[-2], pairs, 2) and of_b.shape[-3:] == (pairs, b.shape[-1], 2)
    decline({"microscaling scales of another shape": not fits})
    of_a, of_b = (
        each if each.is_floating_point() else (each.double() - E8M0_BIAS).exp2().where(each != 255, math.nan)
        for each in (of_a, of_b)
    )
    left = a * of_a.flatten(-2).repeat_interleave(_MX_BLOCK, -1)[..., : a.shape[-1]]
    right = b * of_b.mT.flatten(-3, -2).repeat_interleave(_MX_BLOCK, -2)[..., : b.shape[-2], :]
    return left @ right


def _by_blocks(factor: Tensor, scales: Tensor, height: int, width: int) -> Tensor:
    """The factor, with each block times its scale."""
    rows, columns = factor.shape[-2:]
    fits = scales.is_floating_point() and scales.shape[-2:] == (-(-rows // height), -(-columns // width))
    decline({"scales that do not fit group_sizes": not fits})
    return factor * scales[..., torch.arange(rows) // height, :][..., torch.arange(columns) // width]


def _stored(product: Tensor, output: str, offset: Tensor | None = None, undefined: Tensor | None = None) -> Latitude:
    if output == "int8":
        zero = torch.zeros(()) if offset is None else offset.double().round()
        decline({"an offset beyond int8": ((zero < -128) | (zero > 127)).any()})
        return quantised(product + zero, FORMATS[output], product.abs() * _SCALED_SUM_ERROR, undefined=undefined)
    if output == "int32":
        return fixed(product.int(), "exact", undefined)
    decline({f"output_dtype {output}": output not in ("float16", "bfloat16", "float32", "float64")})
    return fixed(product, undefined=undefined)
