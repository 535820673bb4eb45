"""The references that come with npu_probe: torch_npu's common operators, and ATen's that only an NPU has a kernel for.

Names and defaults are those of the schemas. A reference lists the optional tensors that it models and no others, so a
call with any other argument is declined, also with one that a later torch_npu adds.
"""

import inspect
from collections.abc import Callable
from typing import Any

from npu_probe.checking.shipped import attention, caches, layers, products, quantisers
from npu_probe.checking.shipped.limits import decline

SHIPPED: dict[str, Callable[..., Any]] = {
    "aten.matmul_backward": products.matmul_backward,
    "npu.npu_grouped_matmul": products.npu_grouped_matmul,
    "npu.npu_quant_matmul": products.npu_quant_matmul,
    "npu.npu_fusion_attention": attention.npu_fusion_attention,
    "npu.npu_fusion_attention_grad": attention.npu_fusion_attention_grad,
    "npu.npu_fused_infer_attention_score": attention.npu_fused_infer_attention_score,
    "atb._npu_paged_attention": attention.npu_paged_attention,
    "npu.npu_scatter_pa_kv_cache": caches.npu_scatter_pa_kv_cache,
    "atb._npu_reshape_and_cache": caches.npu_reshape_and_cache,
    "npu.npu_rms_norm": layers.npu_rms_norm,
    "npu.npu_add_rms_norm": layers.npu_add_rms_norm,
    "npu.npu_rms_norm_backward": layers.npu_rms_norm_backward,
    "npu.npu_swiglu": layers.npu_swiglu,
    "npu.npu_swiglu_backward": layers.npu_swiglu_backward,
    "npu.npu_rotary_mul": layers.npu_rotary_mul,
    "npu.npu_rotary_mul_backward": layers.npu_rotary_mul_backward,
    "npu.npu_dynamic_quant": quantisers.npu_dynamic_quant,
    "npu.npu_dynamic_mx_quant": quantisers.npu_dynamic_mx_quant,
    "npu.npu_dtype_cast": quantisers.npu_dtype_cast,
    "npu._npu_dtype_cast": quantisers.npu_dtype_cast,
    "npu.npu_dtype_cast_backward": quantisers.npu_dtype_cast_backward,
    "npu._npu_dtype_cast_backward": quantisers.npu_dtype_cast_backward,
}


def call_shipped(reference: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call it by name. What ATen and older versions of torch_npu call `self` is `input` here."""
    known = inspect.signature(reference).parameters
    named = {"input" if name == "self" else name: value for name, value in arguments.items()}
    given = (name for name, value in named.items() if not (value is None or (isinstance(value, list) and not value)))
    decline({f"the argument {name}": name not in known for name in given})
    return reference(**{name: value for name, value in named.items() if name in known})
