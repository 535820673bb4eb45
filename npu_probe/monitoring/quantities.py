"""The quantities that the optimizer does not hold, and that are worked out from its state."""

from typing import Any

import torch

from npu_probe.monitoring.adapters.base import Piece
from npu_probe.recording.values.readable import make_readable
from npu_probe.storage.format import HISTOGRAM_BINS, HISTOGRAM_LIMIT, Shard
from npu_probe.summary.layout import is_freed

_CHUNK = 2**22  # elements; bounds the memory of a histogram's indices


def shard_of(piece: Piece) -> Shard | None:
    return piece.shard or make_readable(piece.master).shard


def _local(tensor: Any) -> torch.Tensor | None:
    """In at least float32. Arithmetic on a DTensor could communicate."""
    local = make_readable(tensor).tensor if isinstance(tensor, torch.Tensor) else None
    if local is None or is_freed(local):
        return None
    if local.is_complex():
        local = torch.view_as_real(local)
    return local if local.dtype is torch.float64 else local.float()


def sign_agreement(piece: Piece) -> torch.Tensor | None:
    """Before the update, which mixes the gradient into the momentum."""
    momentum = _local(piece.state.get("exp_avg", piece.state.get("momentum_buffer")))
    grad = None if momentum is None else _local(piece.grad)
    return None if grad is None or momentum is None else (grad.sign() == momentum.sign()).to(torch.uint8)


def ratio(piece: Piece) -> torch.Tensor | None:
    """m/√v, and 0 for an element that has never had a gradient."""
    first, second = _local(piece.state.get("exp_avg")), _local(piece.state.get("exp_avg_sq"))
    return None if first is None or second is None else (first / second.sqrt()).masked_fill_(second == 0, 0)


def update(piece: Piece) -> torch.Tensor | None:
    """Adam's step, before the learning rate and weight decay."""
    state, group = piece.state, piece.group
    first, second = _local(state.get("exp_avg")), _local(state.get("max_exp_avg_sq", state.get("exp_avg_sq")))
    step = state.get("step", group.get("step"))
    if first is None or second is None or step is None or "betas" not in group:
        return None
    if isinstance(step, torch.Tensor):  # if no update has happened yet, the moments are 0 and so is the result
        step = max(1.0, float(step)) if step.is_cpu else step.clamp(min=1)
    first_bias, second_bias = (1 - beta**step for beta in group["betas"][:2])
    result: torch.Tensor = (first / first_bias).div_((second / second_bias).sqrt_().add_(group.get("eps", 0.0)))
    return result


def histogram(tensor: torch.Tensor) -> torch.Tensor:
    """`histc` is refused in deterministic mode, and `bincount` waits for the device."""
    counts = torch.zeros(HISTOGRAM_BINS + 1, dtype=torch.int64, device=tensor.device)
    for chunk in tensor.reshape(-1).split(_CHUNK):
        bins = (chunk * (HISTOGRAM_BINS / 2 / HISTOGRAM_LIMIT)).floor_().add_(HISTOGRAM_BINS // 2)
        index = bins.clamp_(0, HISTOGRAM_BINS - 1).masked_fill_(~chunk.isfinite(), HISTOGRAM_BINS).long()
        counts.scatter_add_(0, index, counts.new_ones(1).expand(index.shape))
    return counts[:HISTOGRAM_BINS]
