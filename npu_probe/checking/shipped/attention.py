"""References of torch_npu's attention: for training, with its backward, and for inference, with a paged cache.

Inside, every tensor is [batch, heads, tokens, channels]. A packed layout such as TND is one batch, cut into spans.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_probe.checking.latitude import Latitude, fixed
from npu_probe.checking.shipped.limits import UNLIMITED, decline

_PACKED = ("TND", "NTD")
_LANES = 8  # how often the training kernel repeats each of softmax's statistics


class _Masking(NamedTuple):
    """Which keys a query may see. From mode 2 on, the mask is a fixed pattern that says nothing."""

    mask: Tensor | None
    mode: int
    before: int
    after: int

    def hidden(self, rows: int, columns: int) -> Tensor:
        """True where a query may not see a key."""
        mask, mode, before, after = self
        is_causal_step = mode == 3 and rows == 1  # the last token sees all, with or without a mask
        decline(
            {
                f"sparse_mode {mode}": mode not in range(5),
                f"sparse_mode {mode} without a mask": mode > 1 and mask is None and not is_causal_step,
            }
        )
        if mask is None:
            return torch.zeros(rows, columns, dtype=torch.bool)
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows if mode in (3, 4) else 0)
        if mode in (2, 3):
            return ahead > 0
        outside = (ahead > after) | (ahead < -before)
        if mode == 4:
            return outside
        given = mask[..., :rows, :columns].bool()
        decline({"a window of tokens that cuts into atten_mask": mode == 0 and (outside & ~given).any()})
        return given


def _unfolded(tensor: Tensor, layout: str, heads: int) -> Tensor:
    if "H" in layout:
        tensor = tensor.unflatten(-1, (heads, -1))
    return torch.einsum(f"{_axes(layout)}->BNSD", tensor[None] if layout in _PACKED else tensor)


def _folded(tensor: Tensor, layout: str) -> Tensor:
    tensor = torch.einsum(f"BNSD->{_axes(layout)}", tensor)
    return tensor.flatten(-2) if "H" in layout else tensor[0] if layout in _PACKED else tensor


def _axes(layout: str) -> str:
    return "B" + layout.replace("T", "S") if layout in _PACKED else layout.replace("H", "ND")


def _spans(ends: Sequence[int] | None) -> list[slice]:
    bounds = [0, *(ends or ())]
    decline({"lengths that are not running totals": len(bounds) == 1 or bounds != sorted(bounds)})
    return [slice(*span) for span in itertools.pairwise(bounds)]


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)


class _Training:
    """What the forward and the backward of `npu_fusion_attention` share: operands, sequences and scores."""

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor],
        heads: int,
        layout: str,
        ends: tuple[Sequence[int] | None, Sequence[int] | None],
        softmax_layout: str,
    ) -> None:
        query, key, _ = operands
        self.layout = layout = layout.upper()
        decline({f"input_layout {layout!r}": layout not in ("BSH", "SBH", "BSND", "BNSD", "TND")})
        self.query = _unfolded(query, layout, heads)
        self.key, self.value = (_unfolded(each, layout, key.shape[-1] // self.query.shape[-1]) for each in operands[1:])
        self._softmax_layout, self._sequences = softmax_layout, [(slice(None), slice(None))]
        if layout == "TND":
            lasts = [list(each or ())[-1:] for each in ends]
            decline({"tokens after the last sequence": lasts != [[len(query)], [len(key)]]})
            self._sequences = list(zip(*map(_spans, ends), strict=True))

    def scores(self, pse: Tensor | None, scale: float, masking: _Masking) -> Iterator[tuple[slice, slice, Tensor]]:
        """For each sequence, its queries, its keys and their masked scores."""
        decline({"pse in the TND layout": self.layout == "TND" and pse is not None})
        for rows, columns in self._sequences:
            query, key = self.query[:, :, rows], self.key[:, :, columns]
            if not query.shape[2]:
                continue
            hidden = masking.hidden(query.shape[2], key.shape[2])
            decline(
                {
                    "a compressed pse": pse is not None and pse.shape[-2] not in (1, query.shape[2]),
                    "a row that is masked throughout, whose result is not defined": hidden.all(-1).any(),
                }
            )
            scores = (query @ _for_each_head(key, query).mT + (0 if pse is None else pse)) * scale
            yield rows, columns, scores.masked_fill(hidden, -math.inf)

    def statistic_order(self) -> Tensor:
        """For each row of a stored statistic, its index in [batch, heads, tokens].

        In TND the shape is [tokens, heads], yet by default each sequence's part holds [heads, its tokens].
        """
        order = torch.arange(self.query.shape[:3].numel()).view(self.query.shape[:3])
        if self.layout != "TND":
            return order
        if self._softmax_layout == "TND":
            return order[0].T
        return torch.cat([order[0, :, rows].flatten() for rows, _ in self._sequences]).view(order.shape[:0:-1])

    def stored(self, statistic: Tensor) -> Tensor:
        return statistic.flatten()[self.statistic_order()][..., None].repeat_interleave(_LANES, -1)

    def loaded(self, stored: Tensor) -> Tensor:
        return stored[..., 0].flatten()[self.statistic_order().flatten().argsort()].view(*self.query.shape[:3], 1)


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's largest score and sum of exponentials, which the backward takes on trust."""
    decline({"dropout": keep_prob != 1})
    call = _Training((query, key, value), head_num, input_layout, (actual_seq_qlen, actual_seq_kvlen), softmax_layout)
    pieces = []
    for _, columns, scores in call.scores(pse, scale, _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)):
        largest = scores.amax(-1, keepdim=True)
        result = scores.softmax(-1) @ _for_each_head(call.value[:, :, columns], scores)
        pieces.append((result, largest, (scores - largest).exp().sum(-1, keepdim=True)))
    result, largest, total = (torch.cat(each, 2) for each in zip(*pieces, strict=True))
    return _folded(result, call.layout), call.stored(largest), call.stored(total)


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, the key and the value.

    The statistics and the forward's result are taken as given: in ring attention they cover more keys than these.
    """
    decline({"dropout": keep_prob != 1, "softmax_in": softmax_in is not None and softmax_in.numel()})
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise NotImplementedError("no softmax_max, softmax_sum or attention_in")
    call = _Training((query, key, value), head_num, input_layout, (actual_seq_qlen, actual_seq_kvlen), softmax_layout)
    largest, total = call.loaded(softmax_max), call.loaded(softmax_sum)
    dy, result = (_unfolded(each, call.layout, head_num) for each in (dy, attention_in))
    dq, dk, dv = (torch.zeros_like(each) for each in (call.query, call.key, call.value))
    masking = _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)
    for rows, columns, scores in call.scores(pse, scale_value, masking):
        q, grad = call.query[:, :, rows], dy[:, :, rows]
        k, v = (_for_each_head(each[:, :, columns], q) for each in (call.key, call.value))
        weights = (scores - largest[:, :, rows]).exp() / total[:, :, rows]
        of_scores = weights * (grad @ v.mT - (grad * result[:, :, rows]).sum(-1, keepdim=True)) * scale_value
        dq[:, :, rows] = of_scores @ k
        for shared, by_head in ((dk, of_scores.mT @ q), (dv, weights.mT @ grad)):
            shared[:, :, columns] = by_head.unflatten(1, (shared.shape[1], -1)).sum(2)
    return _folded(dq, call.layout), _folded(dk, call.layout), _folded(dv, call.layout)


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    key_antiquant_scale: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
    attention_out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
) -> dict[str, Latitude]:
    """The result and its logsumexp. A query that is padding, or that sees no key, has neither."""
    layout, result_layout = (input_layout.split("_") * 2)[:2]
    is_packed, shared_heads = layout in _PACKED, num_key_value_heads or num_heads
    decline(
        {
            f"input_layout {input_layout!r}": layout not in ("BSH", "BSND", "BNSD", *_PACKED),
            "a quantised query": not query.is_floating_point(),
            "a mask of its own in a packed layout": is_packed and atten_mask is not None and sparse_mode < 2,
            "scales of the cache that are not for each channel": key_antiquant_mode or value_antiquant_mode,
            "only one of query_rope and key_rope": (query_rope is None) != (key_rope is None),
            "block_table without actual_seq_lengths_kv": block_table is not None and not actual_seq_lengths_kv,
        }
    )
    queries = torch.cat([_unfolded(each, layout, num_heads) for each in (query, query_rope) if each is not None], -1)
    batches, _, tokens, _ = queries.shape
    is_step = tokens == 1 and not is_packed
    masking = _Masking(atten_mask, sparse_mode, pre_tokens, next_tokens)
    if is_step and query_rope is None:  # another kernel, which knows the mask alone
        decline({f"sparse_mode {sparse_mode} for one token": sparse_mode > 1 and atten_mask is not None})
        mask = None if atten_mask is None else atten_mask.reshape(-1, 1, 1, atten_mask.shape[-1])
        masking = _Masking(mask, 1, UNLIMITED, UNLIMITED)
    if is_packed:
        sequences = [(0, rows) for rows in _spans(actual_seq_lengths)]
    else:
        sequences = list(enumerate(_prefixes(None if is_step else actual_seq_lengths, batches)))
    is_summed = is_packed and block_table is None  # with a cache, each length is a sequence's own
    key_spans = _spans(actual_seq_lengths_kv) if is_summed else _prefixes(actual_seq_lengths_kv, len(sequences))

    def tokens_of(tensor: Tensor, number: int, step: Tensor | None = None) -> Tensor:
        """The keys or values of one sequence."""
        if block_table is None:
            found = _unfolded(tensor, layout, shared_heads)[sequences[number][0], None, :, key_spans[number]]
        else:
            found = _gathered(_blocks(tensor, shared_heads, block_size), block_table[number], key_spans[number].stop)
        return _dequantised(found, step)

    pieces = []
    for number, (batch, rows) in enumerate(sequences):
        keys = tokens_of(key, number, key_antiquant_scale)
        if key_rope is not None:
            keys = torch.cat([keys, tokens_of(key_rope, number)], -1)
        own = masking
        if masking.mask is not None and masking.mask.dim() > 2 and len(masking.mask) > 1:
            own = masking._replace(mask=masking.mask[batch])
        pieces.append(_Piece(batch, rows, keys, tokens_of(value, number, value_antiquant_scale), own))
    result, logsumexp, undefined = _infer(queries, pieces, scale)

    def laid_out(tensor: Tensor, layout: str) -> Latitude:
        return fixed(_folded(tensor, layout), undefined=_folded(undefined.expand_as(tensor), layout))

    # Versions of the `out` overload differ in what they call their results.
    results = dict.fromkeys(("output.0", "out.0", "attention_out"), laid_out(result, result_layout))
    if softmax_lse_flag:
        names = ("output.1", "out.1", "softmax_lse")
        results |= dict.fromkeys(names, laid_out(logsumexp, "TND" if is_packed else "BNSD"))
    return results


def npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> dict[str, Latitude]:
    """ATB's decode step: one token for each sequence."""
    queries = query.reshape(len(query), num_heads, 1, -1)
    is_plain = key_cache.shape[2:] == (num_kv_heads, queries.shape[-1]) and key_cache.is_floating_point()
    decline(
        {
            "a cache that is not [blocks, tokens, heads, channels] in floats": not is_plain,
            "more lengths than queries": len(context_lens) > len(query),
        }
    )
    pieces = []
    for number, length in enumerate(context_lens.tolist()):
        keys, values = (_gathered(each, block_table[number], length) for each in (key_cache, value_cache))
        pieces.append(_Piece(number, slice(None), keys, values, _Masking(None, 0, UNLIMITED, UNLIMITED)))
    result, _, undefined = _infer(queries, pieces, scale_value)
    return {"out": fixed(result.reshape(out.shape), undefined=undefined.expand_as(result).reshape(out.shape))}


class _Piece(NamedTuple):
    """One sequence of a batch for inference."""

    batch: int
    rows: slice  # its queries
    keys: Tensor
    values: Tensor
    masking: _Masking


def _infer(queries: Tensor, pieces: Sequence[_Piece], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the logsumexp, and which queries have neither."""
    result = queries.new_zeros(*queries.shape[:3], pieces[0].values.shape[-1])
    logsumexp = queries.new_zeros(*queries.shape[:3], 1)
    undefined = torch.ones_like(logsumexp, dtype=torch.bool)
    for batch, rows, keys, values, masking in pieces:
        at = (slice(batch, batch + 1), slice(None), rows)
        hidden = masking.hidden(queries[at].shape[2], keys.shape[2])
        scores = (queries[at] @ _for_each_head(keys, queries).mT * scale).masked_fill(hidden, -math.inf)
        result[at] = scores.softmax(-1) @ _for_each_head(values, queries)
        logsumexp[at], undefined[at] = scores.logsumexp(-1, keepdim=True), hidden.all(-1, keepdim=True)
    return result, logsumexp, undefined


def _prefixes(lengths: Sequence[int] | None, count: int) -> list[slice]:
    """The tokens that count in each of `count` sequences. One length stands for all."""
    if not lengths:
        return [slice(None)] * count
    decline({"fewer lengths than sequences": 1 < len(lengths) < count, "a negative length": min(lengths) < 0})
    return [slice(0, each) for each in itertools.islice(itertools.cycle(lengths), count)]


def _blocks(cache: Tensor, heads: int, block_size: int) -> Tensor:
    """A paged cache as [blocks, tokens, heads, channels]."""
    if cache.dim() == 3 and cache.shape[1] == block_size:
        return cache.reshape(*cache.shape[:2], heads, -1)
    is_by_head = cache.dim() in (4, 5) and (cache.shape[1], cache.shape[-2]) == (heads, block_size)
    decline({f"a cache of the shape {list(cache.shape)}": not is_by_head})
    return cache.movedim(-2, 1)  # in NZ order the channels stay cut in two dimensions, until they are gathered


def _gathered(blocks: Tensor, table: Tensor, length: int) -> Tensor:
    """One sequence's tokens. Other slots are not read, so what they hold has no effect."""
    needed = -(-length // blocks.shape[1])
    used = table[:needed].long()
    decline(
        {"a block outside the cache or its table": len(used) < needed or ((used < 0) | (used >= len(blocks))).any()}
    )
    return blocks[used].flatten(0, 1)[:length].flatten(2).transpose(0, 1)[None]


def _dequantised(tokens: Tensor, step: Tensor | None) -> Tensor:
    if step is None:
        decline({"a quantised cache without its scales": not tokens.is_floating_point()})
        return tokens
    _, heads, _, channels = tokens.shape
    fits = tokens.dtype == torch.int8 and step.numel() in (1, heads * channels)
    decline({"a cache that is not int8 with a scale for each channel": not fits})
    return tokens * (step.reshape(heads, 1, channels) if step.numel() > 1 else step.reshape(()))
