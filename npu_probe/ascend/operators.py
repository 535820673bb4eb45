"""What the schemas of torch_npu's operators leave out: arguments that they write, and results that they do not fill.

On the CPU a fingerprint shows an undeclared write. On a device that would mean waiting, so they are listed here, as
op-plugin's source has them.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

NAMESPACES = ("npu", "atb")
Unfilled = Callable[[Mapping[str, Any]], Collection[str]]  # from a call's arguments to the paths of such results

_UPDATED = {
    "npu_apply_rotary_pos_emb": ("query", "key"),
    "npu_kv_rmsnorm_rope_cache": ("k_cache", "ckv_cache"),
    **dict.fromkeys(("npu_rope_quant_kvcache", "npu_dequant_rope_quant_kvcache"), ("k_cache", "v_cache")),
    **dict.fromkeys(("npu_mla_prolog", "npu_mla_prolog_v2"), ("kv_cache", "kr_cache")),
    **dict.fromkeys(("npu_apply_adam", "npu_apply_adam_w", "npu_bert_apply_adam"), ("out",)),
    "_npu_group_topk": ("self",),
}


class Writes(NamedTuple):
    """The names of the arguments that an operator writes without declaring it."""

    updated: frozenset[str]  # read and written
    filled: frozenset[str]  # written without being read
    scratch: frozenset[str]  # their content means nothing, before or after


def undeclared_writes(name: str, overload: str, arguments: Collection[str]) -> Writes:
    """The `out` overloads with several results take a plain list of buffers, which a schema cannot mark."""
    given = frozenset(arguments)
    updated = given & {*_UPDATED.get(name, ())}
    filled = (given & {"out"}) - updated if overload == "out" else frozenset()
    return Writes(updated, filled, given & {"workspace"})


def _logsumexp_unless(flag: str) -> Unfilled:
    return lambda arguments: () if arguments.get(flag) else ("output.1", "out.1")


def _gradients_of_angles(arguments: Mapping[str, Any]) -> Collection[str]:
    return () if arguments["r1"].requires_grad or arguments["r2"].requires_grad else ("output.1", "output.2")


UNFILLED: dict[str, Unfilled] = {
    "npu_fused_infer_attention_score": _logsumexp_unless("softmax_lse_flag"),
    "npu_fused_infer_attention_score_v2": _logsumexp_unless("return_softmax_lse"),
    "npu_rotary_mul_backward": _gradients_of_angles,
}
