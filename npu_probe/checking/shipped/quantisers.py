"""References of torch_npu's casts and dynamic quantisers."""

import math

import torch
from torch import Tensor

from npu_probe.checking.latitude import Latitude, fixed
from npu_probe.checking.shipped.limits import decline
from npu_probe.checking.shipped.number_formats import E8M0_BIAS, FORMATS, ROUNDINGS, floor_log2, quantised, type_name

# How far a quotient may be off before it is rounded: one rounding of float16, through which a kernel may cast.
_QUOTIENT_ERROR = 2**-11


def npu_dtype_cast(input: Tensor, dtype: int | torch.dtype) -> Latitude:
    name = type_name(dtype)
    target = vars(torch).get(name)
    if not isinstance(target, torch.dtype) or name.startswith(("quint", "float8_e8m0")):
        raise NotImplementedError(f"the dtype {name}")
    if target.is_floating_point or target.is_complex:
        return fixed(input.to(torch.complex128 if target.is_complex else torch.float64), "own")
    if input.is_floating_point() and target != torch.bool:
        limits = torch.iinfo(target)
        decline({f"a value that {name} cannot hold": not ((input >= limits.min) & (input <= limits.max)).all()})
    return fixed(input.to(target), "exact")


def npu_dtype_cast_backward(grad: Tensor, dtype: torch.dtype, grad_dtype: int | None = None) -> Latitude:
    decline({"a gradient that is held in bytes": grad.dtype == torch.uint8})
    return npu_dtype_cast(grad, dtype)


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Latitude, Latitude]:
    """The quantised values and their scales. A scale is held to float32's rounding, whatever the input's dtype is."""
    name = "int8" if dst_type is None else type_name(dst_type)
    decline(
        {
            f"dst_type {name}": name not in FORMATS or name.startswith("float4"),
            f"quant_mode {quant_mode!r}": quant_mode not in ("pertoken", "pertensor"),
            "dst_type_max": dst_type_max,
            "an input that is not finite": not input.isfinite().all(),
        }
    )
    if smooth_scales is not None and group_index is not None:
        rows = torch.arange(math.prod(input.shape[:-1]))
        decline({"tokens after the last group": int(group_index[-1]) != len(rows)})
        smooth_scales = smooth_scales[torch.bucketize(rows, group_index.long(), right=True)].view(input.shape)
    smoothed = input if smooth_scales is None else input * smooth_scales
    largest = smoothed.abs().amax(-1) if quant_mode == "pertoken" else smoothed.abs().amax().reshape(1)
    scale = largest / FORMATS[name].largest
    is_zero = (scale == 0)[..., None]  # the documented formula divides zero by zero
    exact = (smoothed / scale[..., None]).masked_fill(is_zero, 0)
    return quantised(exact, FORMATS[name], exact.abs() * _QUOTIENT_ERROR, undefined=is_zero), fixed(scale, "own")


def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Latitude, Latitude]:
    """Microscaling: each block along `axis` shares a power of two.

    Dividing by it is exact, so `round_mode` decides every tie. The scales come in pairs, in a last dimension of 2.
    """
    name = type_name(dst_type)
    decline(
        {
            f"dst_type {name}": name not in FORMATS or not name.startswith("float"),
            f"round_mode {round_mode!r}": round_mode not in ROUNDINGS,
            f"scale_alg {scale_alg}": scale_alg and not (scale_alg == 1 and name.startswith("float8")),
            "dst_type_max": dst_type_max,
            "max_low_bound": max_low_bound,
            "an input that is not finite": not input.isfinite().all(),
        }
    )
    target, axis, length = FORMATS[name], axis % input.dim(), input.shape[axis]
    padded = torch.nn.functional.pad(input.movedim(axis, -1), (0, -length % (2 * block_size)))
    largest = padded.unflatten(-1, (-1, block_size)).abs().amax(-1)
    exponents = floor_log2(largest) - math.floor(math.log2(target.largest))
    if scale_alg:  # the least power with which nothing saturates
        exponents += largest > target.largest * exponents.exp2()
    exponents = exponents.clamp(min=-E8M0_BIAS)
    divisors = exponents.exp2().repeat_interleave(block_size, -1)[..., :length].movedim(-1, axis)
    scales = (exponents + E8M0_BIAS).to(torch.uint8).unflatten(-1, (-1, 2)).movedim(-2, axis)
    return quantised(input / divisors, target, 0.0, round_mode), fixed(scales, "exact")
