"""What torch_npu's common fused operators compute. Names and defaults are those of their schemas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_UNLIMITED = 2147483647


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    rstd = (input.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return input * rstd * gamma, rstd


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, value = input.chunk(2, dim)
    return gate * gate.sigmoid() * value


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    if rotate is not None:
        turned = input @ rotate
    elif rotary_mode == "half":
        turned = input.roll(input.shape[-1] // 2, -1)
        turned[..., : input.shape[-1] // 2] *= -1
    elif rotary_mode == "interleave":
        turned = input.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        turned[..., ::2] *= -1
    else:
        raise NotImplementedError(f"rotary_mode {rotary_mode!r}")
    return input * r1 + turned * r2


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor]:
    """Only the first result: the others are the kernel's notes for its own backward."""
    layout = input_layout.upper()
    uncovered = {
        "dropout": keep_prob != 1 or dropout_mask is not None,
        "padding_mask": padding_mask is not None,
        "sink": sink is not None,
        f"sparse_mode {sparse_mode}": sparse_mode not in range(5),
        f"sparse_mode {sparse_mode} without a mask": sparse_mode > 1 and atten_mask is None,
        f"input_layout {layout!r}": layout not in ("BSH", "SBH", "BSND", "BNSD", "TND"),
        "pse in the TND layout": layout == "TND" and pse is not None,
    }
    if any(uncovered.values()):
        raise NotImplementedError(", ".join(what for what, found in uncovered.items() if found))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """In the order batch, head, token, channel."""
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        rows, columns = q.shape[2], k.shape[2]
        if pse is not None and pse.shape[-2] not in (1, rows):
            raise NotImplementedError("a compressed pse")
        scores = (q @ k.mT + (0 if pse is None else pse)) * scale
        if atten_mask is None:
            return scores.softmax(-1) @ v
        hidden = _hidden(atten_mask, rows, columns, sparse_mode, pre_tockens, next_tockens)
        if hidden.all(-1).any():
            raise NotImplementedError("a row that is masked throughout, whose result is not defined")
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v

    if layout == "TND":
        q_ends, kv_ends = list(actual_seq_qlen or ()), list(actual_seq_kvlen or ())
        if q_ends[-1:] != [len(query)]:
            raise NotImplementedError("tokens after the last sequence")
        pieces = zip(query.tensor_split(q_ends), key.tensor_split(kv_ends), value.tensor_split(kv_ends), strict=True)
        results = [attend(*(each.transpose(0, 1)[None] for each in piece)) for piece in pieces if len(piece[0])]
        return (torch.cat(results, 2)[0].transpose(0, 1),)
    if layout in ("BSH", "SBH"):
        query = query.unflatten(-1, (head_num, -1))
        key = key.unflatten(-1, (-1, query.shape[-1]))
        value = value.unflatten(-1, (key.shape[-2], -1))
    axes = layout.replace("H", "ND")
    result = attend(*(torch.einsum(f"{axes}->BNSD", each) for each in (query, key, value)))
    result = torch.einsum(f"BNSD->{axes}", result)
    return (result.flatten(-2) if "H" in layout else result,)


def _hidden(mask: Tensor, rows: int, columns: int, mode: int, before: int, after: int) -> Tensor:
    """True where a query may not see a key. From mode 2 on, the mask is a fixed pattern that says nothing."""
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows if mode in (3, 4) else 0)
    if mode in (2, 3):
        return ahead > 0
    outside = (ahead > after) | (ahead < -before)
    if mode == 4:
        return outside
    given = mask[..., :rows, :columns].bool()
    if mode == 0 and (outside & ~given).any():
        raise NotImplementedError("pre_tockens or next_tockens that cut into atten_mask, which is not defined")
    return given


SHIPPED: dict[str, Callable[..., Any]] = {
    f"npu.{each.__name__}": each for each in (npu_rms_norm, npu_swiglu, npu_rotary_mul, npu_fusion_attention)
}
