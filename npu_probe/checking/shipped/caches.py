"""References of the operators that write keys and values into a paged cache. They copy, so every bit must be right."""

from torch import Tensor

from npu_probe.checking.latitude import Latitude, fixed
from npu_probe.checking.shipped.limits import decline


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str | None = "PA_NZ",
) -> dict[str, Latitude]:
    decline({f"cache_mode {cache_mode!r}": cache_mode not in (None, "Norm", "PA_NZ")})
    token_dim = -2 if cache_mode == "PA_NZ" else 1
    return {
        "key_cache": _written(key_cache, key, slot_mapping, token_dim),
        "value_cache": _written(value_cache, value, slot_mapping, token_dim),
    }


def npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> dict[str, Latitude]:
    decline({"a cache that is not [blocks, tokens, heads, channels]": key_cache.shape[2:] != key.shape[1:]})
    return npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices, cache_mode="Norm")


def _written(cache: Tensor, tokens: Tensor, slots: Tensor, token_dim: int) -> Latitude:
    """The cache after the write. A negative slot is padding, and a slot that is named twice may hold anything."""
    by_token = cache.movedim(token_dim, 1)
    rows = by_token.flatten(0, 1).flatten(1).clone()
    decline(
        {
            "tokens that are not [tokens, heads, channels], with a slot each": tokens.dim() != 3
            or slots.shape != tokens.shape[:1],
            "a cache whose slots have another size than a token": tokens.shape[1:].numel() != rows.shape[1],
            "a slot beyond the cache": (slots >= len(rows)).any(),
        }
    )
    used = slots[slots >= 0].long()
    rows[used] = tokens[slots >= 0].flatten(1)
    repeated = (used.bincount(minlength=len(rows)) > 1)[:, None].expand_as(rows)
    result, undefined = (each.reshape(by_token.shape).movedim(1, token_dim) for each in (rows, repeated))
    return fixed(result, "exact", undefined if repeated.any() else None)
