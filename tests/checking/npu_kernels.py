"""Stand-ins for torch_npu's kernels, under the schemas of its wheel.

They compute as a device does, in float32 with narrow results, and by other routes than the references take: autograd,
torch's own attention and casts, and loops over tokens.
"""

import contextlib
import functools
import re

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from tests.vendor import unpacked

KERNELS = {}


def kernel(*names):
    def register(function):
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


# The wheel's library builds these two at run time, so they follow op-plugin's source.
_ATB = {
    "atb._npu_paged_attention.default": "_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, "
    "int num_kv_heads, int num_heads, float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out, *, "
    "Tensor? workspace=None) -> ()",
    "atb._npu_reshape_and_cache.default": "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_indices) -> ()",
}


@functools.cache
def schemas():
    """The text of each schema in the wheel, by `namespace.name.overload`."""
    found, library = dict(_ATB), (unpacked("torch_npu==2.13.0") / "torch_npu/lib/libtorch_npu.so").read_bytes()
    for arrow in re.finditer(rb"\) -> [^\0]*", library):
        text = library[library.rfind(b"\0", 0, arrow.start()) + 1 : arrow.end()].decode(errors="replace")
        if match := re.match(r"(\w+)(?:\.(\w+))?\(", text):
            found[f"npu.{match[1]}.{match[2] or 'default'}"] = text
    return found


@contextlib.contextmanager
def installed(name, function=None):
    """The operator, with a CPU kernel that gets every argument by name."""
    namespace, packet, overload = name.split(".")
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        if namespace != "aten":
            is_random = packet == "npu_fusion_attention"
            library.define(schemas()[name], tags=(torch.Tag.nondeterministic_seeded,) * is_random)
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        defaults = {each.name: each.default_value for each in op._schema.arguments}

        def run(*args, **kwargs):
            with _disable_current_modes():  # the real kernels are C++, so no operator inside them is recorded
                return (function or KERNELS[name])(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)

        library.impl(op, run, "CPU" if namespace == "aten" else "CompositeExplicitAutograd")
        yield op


def gradients(function, grad, *operands):
    """Autograd is off inside a kernel, so what needs it is computed before the call."""
    leaves = [each.float().clone().requires_grad_() for each in operands]
    return torch.autograd.grad(function(*leaves), leaves, grad.float())


def matmul_backward(grad, self, other, mask):
    """As torch_npu does, it sums over the batch only for a matrix or a vector."""
    batch = torch.broadcast_shapes(self.shape[:-2], other.shape[:-2])
    operands = [each.expand(*batch, -1, -1) if each.dim() > 2 else each for each in (self, other)]
    results = list(gradients(torch.matmul, grad, *operands))
    if self.dim() == 1 and other.dim() < 3:
        results[0] = results[0][None]
    return tuple(each.to(grad.dtype) if wanted else None for each, wanted in zip(results, mask, strict=True))


@kernel("npu.npu_add_rms_norm.default")
def add_rms_norm(x1, x2, gamma, epsilon):
    total = x1 + x2
    squares = (
        total.float().flatten(-gamma.dim()).var(-1, correction=0) + total.float().flatten(-gamma.dim()).mean(-1) ** 2
    )
    rstd = (squares + epsilon) ** -0.5
    return F.rms_norm(total, gamma.shape, gamma, epsilon), rstd.view(*rstd.shape, *[1] * gamma.dim()), total


def rms_norm_backward(dy, input, gamma, rstd):
    dx, dgamma = gradients(lambda x, g: F.rms_norm(x, g.shape, g, 1e-6), dy, input, gamma)
    return dx.to(dy.dtype), dgamma


def swiglu_backward(grad_output, input, dim):
    return gradients(lambda x: F.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1], grad_output, input)[0].to(input.dtype)


def rotary_mul_backward(grad, input, r1, r2, rotary_mode):
    size = input.shape[-1]
    turn, eye = torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(size // 2)
    matrix = torch.kron(turn, eye) if rotary_mode == "half" else torch.kron(eye, turn)
    (dx,) = gradients(lambda x: x * r1.float() + x @ matrix * r2.float(), grad, input)
    return dx.to(input.dtype), torch.full_like(r1, 7), torch.full_like(r2, 7)


DTYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 15: torch.bfloat16, 23: torch.float8_e5m2}
DTYPES |= {24: torch.float8_e4m3fn, 291: torch.float8_e5m2, 292: torch.float8_e4m3fn}
FLOAT4 = {296: torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), 297: torch.arange(8) / 4}


@kernel("npu.npu_dtype_cast.default", "npu._npu_dtype_cast_backward.default")
def dtype_cast(dtype, input=None, grad=None, **_):
    return (grad if input is None else input).to(DTYPES.get(dtype, dtype), copy=True)


@kernel("npu.npu_dynamic_quant.default")
def dynamic_quant(input, smooth_scales, group_index, dst_type, quant_mode, largest=None, rounding=torch.round, **_):
    x = input.float()
    if group_index is not None:
        x = x * smooth_scales.repeat_interleave(group_index.diff(prepend=group_index.new_zeros(1)), 0)
    elif smooth_scales is not None:
        x = x * smooth_scales
    dtype = torch.int8 if dst_type in (None, 16) else DTYPES[dst_type]
    largest = largest or (7 if dst_type == 16 else 127 if dtype == torch.int8 else torch.finfo(dtype).max)
    peak = x.norm(torch.inf, -1) if quant_mode == "pertoken" else x.norm(torch.inf)[None]
    y = x * (largest / peak)[..., None]
    y = (rounding(y).clamp(-128, 127) if dtype == torch.int8 else y).to(dtype)
    if dst_type == 16:
        y = ((y[..., ::2] & 15) | (y[..., 1::2] << 4)).view(torch.int32)
    return y, peak * (1 / largest)


@kernel("npu.npu_dynamic_mx_quant.default")
def dynamic_mx_quant(input, axis, round_mode, dst_type, block_size, scale_alg, **_):
    largest = float(FLOAT4[dst_type][-1] if dst_type in FLOAT4 else torch.finfo(DTYPES[dst_type]).max)
    pieces, scales = [], []
    for block in input.float().split(block_size, axis):
        peak = block.abs().amax(axis, keepdim=True)
        power = (
            (peak / largest).log2().ceil() if scale_alg else peak.log2().floor() - torch.tensor(largest).log2().floor()
        )
        power = power.clamp(min=-127)
        pieces.append((block.double() / 2 ** power.double()).clamp(-largest, largest).float())
        scales.append((power + 127).to(torch.uint8))
    scales += [torch.zeros_like(scales[0])] * (len(scales) % 2)
    y, scale = torch.cat(pieces, axis), torch.stack([torch.cat(scales[n::2], axis) for n in (0, 1)], -1)
    if dst_type not in FLOAT4:
        return y.to(DTYPES[dst_type]), scale
    preference = torch.arange(8) % 2 if round_mode == "rint" else -torch.arange(8)  # among tied codes
    distances = (y.abs()[..., None] - FLOAT4[dst_type]).abs().double() + preference * 1e-12
    codes = (distances.argmin(-1) + 8 * (y < 0)).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2], scale


def packed_scale(scale, offset=None):
    """What `npu_trans_quant_param` gives."""
    bits = scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46
    return bits if offset is None else bits | (offset.round().long() & 511) << 37


def block_product(a, b, of_a, of_b, depth):
    """The scales have been spread to [rows, blocks] and [blocks, columns]."""
    blocks = zip(a.float().split(depth, -1), b.float().split(depth, -2), strict=True)
    return sum(left @ right * of_a[:, n, None] * of_b[n] for n, (left, right) in enumerate(blocks))


def scaled_product(a, b, bias, scale, per_token):
    if scale is not None and scale.dtype == torch.uint8:
        of_a, of_b = 2 ** (per_token.flatten(1) - 127.0), 2 ** (scale.permute(0, 2, 1).flatten(0, 1) - 127.0)
        return block_product(a, b, of_a, of_b, 32) + (0 if bias is None else bias)
    total = (a.int() @ b.int()) if a.dtype == torch.int8 else a.float() @ b.float()
    is_integer = bias is not None and bias.dtype == torch.int32
    total = total + bias if is_integer else total
    if scale is not None:
        total = total * (scale.view(torch.float32)[::2] if scale.dtype == torch.int64 else scale.float())
    total = total if per_token is None else total * per_token.reshape(-1, 1)
    return total if is_integer or bias is None else total + bias


@kernel("npu.npu_quant_matmul.default")
def quant_matmul(x1, x2, scale, offset, pertoken_scale, bias, output_dtype, group_sizes, **_):
    dtype = DTYPES[output_dtype or 1]
    if scale.dim() == 2 and pertoken_scale is not None:
        of_a = pertoken_scale.repeat_interleave(group_sizes[0], 0)[: len(x1)]
        of_b = scale.repeat_interleave(group_sizes[1], 1)[:, : x2.shape[1]]
        return block_product(x1, x2, of_a, of_b, group_sizes[2]).to(dtype)
    if scale.dtype == torch.float32 and pertoken_scale is None and dtype in (torch.int8, torch.float16):
        scale = packed_scale(scale, offset)
    total = scaled_product(x1, x2, bias, None if dtype == torch.int32 else scale, pertoken_scale)
    if dtype == torch.int8:
        total = (total.round() + (scale << 18 >> 55)).clamp(-128, 127)
    return total.to(dtype)


@kernel("npu.npu_grouped_matmul.default", "npu.npu_grouped_matmul.List")
def grouped_matmul(x, weight, bias, scale, per_token_scale, group_list, split_item, group_type, **more):
    dtype = DTYPES.get(more["output_dtype"], more["output_dtype"]) or x[0].dtype
    groups = torch.as_tensor(group_list if group_list is not None else [len(each) for each in x])
    if group_list is not None and not more["group_list_type"]:
        groups = groups.diff(prepend=groups.new_zeros(1))
    owners = groups[:, 0].repeat_interleave(groups[:, 1]) if groups.dim() == 2 else torch.repeat_interleave(groups)
    if group_type == 2:
        chosen = F.one_hot(owners, len(groups)).float()
        total = torch.einsum("mk,kg,kn->gmn", x[0].float(), chosen, weight[0].float())
        return [(total * (scale[0] * per_token_scale[0]).view(-1, 1, 1) if scale else total).to(dtype)]

    def of(tensors, group):
        return None if not tensors else tensors[0][group] if weight[0].dim() == 3 else tensors[group]

    rows = []
    for number, (token, group) in enumerate(zip(torch.cat(x), owners.tolist(), strict=False)):
        matrix = of(weight, group)
        if more["antiquant_scale"]:
            matrix = (matrix + of(more["antiquant_offset"], group)) * of(more["antiquant_scale"], group)
        own = per_token_scale[0][number, None] if per_token_scale else None
        rows.append(scaled_product(token[None], matrix, of(bias, group), of(scale, group), own))
    activation = {0: lambda y: y, 1: F.relu, 2: torch.nn.GELU("tanh"), 5: F.silu}[more["act_type"]]
    result = activation(torch.cat(rows))
    result = (result.round().clamp(-128, 127) if dtype == torch.int8 else result).to(dtype)
    if split_item < 2:
        return [each.clone() for each in result.split(groups.tolist())]
    leftovers = torch.full((sum(map(len, x)) - len(rows), result.shape[1]), 100).to(dtype)
    return [torch.cat([result, leftovers * 300 if dtype.is_floating_point else leftovers])]


@kernel("npu.npu_scatter_pa_kv_cache.default", "atb._npu_reshape_and_cache.default")
def scatter(key, value, key_cache, value_cache, slot_mapping=None, slot_indices=None, cache_mode="Norm", **_):
    for number, slot in enumerate((slot_indices if slot_mapping is None else slot_mapping).tolist()):
        for cache, tokens in ((key_cache, key), (value_cache, value)) if slot >= 0 else ():
            block, place = divmod(slot, cache.shape[-2 if cache_mode == "PA_NZ" else 1])
            target = cache[block, ..., place, :] if cache_mode == "PA_NZ" else cache[block, place]
            target.copy_(tokens[number].view(target.shape))


LAYOUTS = {  # from [batch, heads, tokens, channels]
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "NBSD": lambda x: x.transpose(0, 1),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
    "NTD": lambda x: x.transpose(0, 1).flatten(1, 2),
}


def attend(q, k, v, seen, scale):
    """torch's attention, and each row's largest score and logsumexp."""
    q, k, v = q.float(), k.float(), v.float()
    scores = torch.einsum("bgnqd,bgkd->bgnqk", q.unflatten(1, (k.shape[1], -1)), k).flatten(1, 2) * scale
    scores = scores.where(seen, -torch.inf)
    result = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return result, scores.amax(-1, keepdim=True), scores.logsumexp(-1, keepdim=True)
