"""Which of torch's operators a dump may have us run, and what to know about their results.

The private torch names that checking needs are all here.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch

from npu_probe.numerics.operators import allocates

# Besides these families, only what torch tags as pointwise or as a reduction.
_FAMILIES = """
    mm bmm addmm addmv addbmm addr baddbmm mv dot vdot matmul linear int_mm grouped_mm trilinear addmm_activation
    convolution embedding embedding_dense softmax log_softmax safe_softmax
    native_layer_norm native_group_norm native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training
    fused_rms_norm weight_norm_interface scaled_dot_product_flash_attention_for_cpu
    gelu silu mish glu elu celu relu leaky_relu prelu_kernel threshold softplus softshrink hardshrink hardsigmoid
    hardswish hardtanh log_sigmoid sigmoid tanh dropout native_dropout
    nll_loss nll_loss2d mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d grid_sampler_2d im2col col2im pixel_shuffle pixel_unshuffle
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    sum nansum mean prod var std var_mean std_mean norm linalg_vector_norm logsumexp all any count_nonzero trace
    max min amax amin aminmax argmax argmin topk sort kthvalue median cumsum cumprod logcumsumexp cummax cummin
    cat stack clone copy to_copy repeat repeat_interleave roll flip tril triu where masked_fill masked_scatter
    masked_select nonzero index index_select index_add index_fill index_copy index_put gather scatter scatter_add
    scatter_reduce slice select slice_scatter select_scatter searchsorted bucketize bincount isin
    fill zero zeros ones full eye arange linspace scalar_tensor zeros_like ones_like full_like
    new_zeros new_ones new_full
    add sub rsub mul div floor_divide pow sqrt rsqrt reciprocal neg abs sign exp log lerp addcmul addcdiv
    maximum minimum clamp_min clamp_max eq ne lt le gt ge polar complex fft_r2c fft_c2r fft_c2c
    layer_norm group_norm batch_norm rms_norm conv1d conv2d conv3d conv_transpose2d scaled_dot_product_attention
    einsum outer cross_entropy_loss nll_loss_nd max_pool2d pad type_as _and_ _or_ _xor_ histc fused_adam fused_adamw
    native_multi_head_attention transformer_encoder_layer_fwd diag_embed
    amp_foreach_non_finite_check_and_unscale amp_update_scale
"""
_ALLOWED = frozenset(_FAMILIES.split())
_TAGS = {torch.Tag.pointwise, getattr(torch.Tag, "reduction", torch.Tag.pointwise)}
_AFFIXES = re.compile(r"^_foreach_|^_|_backward(_data)?|_forward|_$")
_NO_ARITHMETIC = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?_|set_|_unsafe_view|_local_scalar_dense"
    r"|item|is_nonzero|promote_types|result_type|is_same_size|is_pinned|record_stream|unsafe_split(_with_sizes)?"
    r"|_assert_\w+|_linalg_check_errors|_has_compatible_shallow_copy_type|_has_same_storage_numel"
)
_READS_ONLY_SHAPE = re.compile(r"aten\.(\w+_like|new_\w+)\.\w+")
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "addbmm", "baddbmm", "matmul", "linear", "grouped_mm"})
# They move, choose or compare elements, and round nothing but their result.
_EXACT_FAMILIES = """
    cat stack clone copy to_copy repeat repeat_interleave roll flip tril triu where masked_fill masked_scatter
    masked_select embedding index index_select index_fill index_copy gather slice select slice_scatter select_scatter
    constant_pad_nd max min amax amin aminmax argmax argmin topk sort kthvalue median cummax cummin maximum minimum
    eq ne lt le gt ge floor ceil trunc frac sign abs neg relu threshold
"""
_EXACT = frozenset(_EXACT_FAMILIES.split())

# They are replayed in the recorded dtype: in float64 they would compute something else, or refuse to run.
OWN_DTYPE = frozenset(
    {"nan_to_num", "nextafter", "histc", "amp_foreach_non_finite_check_and_unscale", "amp_update_scale"}
)
SCALER_ARGUMENTS = ("grad_scale", "found_inf")  # fused optimizers take them only in float32
# Where elements tie, any of their positions is right. The number is the default of `dim`.
POSITIONS = {"topk": -1, "sort": -1, "kthvalue": -1} | dict.fromkeys(
    ("max", "min", "argmax", "argmin", "median", "cummax", "cummin"), None
)
POOLS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3, "adaptive_max_pool2d": 2}  # pooled dimensions
# Their second result is for their own backward, and each backend fills it in its own way.
_PRIVATE_SECOND_RESULT = frozenset({"log_sigmoid", "nll_loss", "nll_loss2d", *POOLS})


@functools.lru_cache(maxsize=4096)
def family(name: str) -> str:
    """`softmax` for `aten._softmax_backward_data.default`. Empty outside aten."""
    return _AFFIXES.sub("", name.split(".")[1]) if name.startswith("aten.") else ""


def find(name: str) -> Any:
    """The overload of this name, if this process has it. Nothing is imported."""
    if not re.fullmatch(r"[A-Za-z_]\w*\.\w+\.\w+", name, re.ASCII):
        return None
    try:
        found = functools.reduce(getattr, name.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, torch._ops.OpOverload) and str(found) == name else None


def name_of(op: object) -> str | None:
    name = str(getattr(op, "_qualname", op)).removeprefix("torch.ops.").replace("::", ".")  # `custom_op` has no `str`
    return name if re.fullmatch(r"\w+\.\w+(\.\w+)?", name) else None


def parameters(op: Any) -> list[Any]:
    """The arguments in the operator's schema."""
    return list(op._schema.arguments)


def returns_list(name: str) -> bool:
    """Whether the operator is installed and returns one list, whose length its schema does not fix."""
    op = find(name)
    return op is not None and [str(each.type) for each in op._schema.returns] == ["List[Tensor]"]


def product_kind(name: str) -> Literal["matmul", "convolution"] | None:
    """Which switch for TF32 or HF32 applies to the operator."""
    return "matmul" if family(name) in _PRODUCTS else "convolution" if family(name) == "convolution" else None


def is_exact(name: str) -> bool:
    return family(name) in _EXACT


def is_saved_statistic(name: str, path: str) -> bool:
    """Whether a result is a norm's mean or deviation, which a backend may keep in float32 for its backward."""
    return "norm" in family(name) and "backward" not in name and path.startswith("output.") and path != "output.0"


def is_logsumexp_of_attention(name: str, path: str) -> bool:
    """Whether it is the result that attention keeps in float32 even where all inputs are narrower."""
    return "attention" in family(name) and "backward" not in name and path == "output.1"


def is_unspecified(name: str, path: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a backend may return anything, or nothing, as this result."""
    prefix, _, index = path.partition(".")
    if prefix != "output" or not index.isdigit() or not family(name):
        return False
    if isinstance(wanted := arguments.get("output_mask"), list):
        return wanted[int(index) : int(index) + 1] == [False]
    if "batch_norm" in family(name) and is_saved_statistic(name, path):
        return not arguments.get("training")
    return family(name) in _PRIVATE_SECOND_RESULT and index == "1"


def is_allowed(name: str) -> bool:
    op = find(name) if name.startswith("aten.") else None
    return op is not None and (family(name) in _ALLOWED or not _TAGS.isdisjoint(op.tags))


@functools.lru_cache(maxsize=4096)
def computes_nothing(name: str) -> bool:
    """Whether the operator is a view, an allocation, an assertion or the like."""
    if allocates(name):
        return True
    op = find(name) if name.startswith("aten.") else None
    if op is None:
        return False
    return bool(op.is_view or torch.Tag.inplace_view in op.tags or _NO_ARITHMETIC.fullmatch(name.split(".")[1]))


def reads_only_shape(name: str) -> bool:
    return _READS_ONLY_SHAPE.fullmatch(name) is not None
