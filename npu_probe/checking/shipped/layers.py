"""References of torch_npu's RMS norms, SwiGLU and rotary embedding, forward and backward."""

import torch
from torch import Tensor


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    rstd = (_mean_over(gamma, input.square()) + epsilon).rsqrt()
    return input * rstd * gamma, rstd


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    rstd = rstd.reshape(input.shape[: input.dim() - gamma.dim()] + (1,) * gamma.dim())
    normed, scaled = input * rstd, dy * gamma
    return (scaled - normed * _mean_over(gamma, scaled * normed)) * rstd, (dy * normed).sum_to_size(gamma.shape)


def _mean_over(gamma: Tensor, tensor: Tensor) -> Tensor:
    return tensor.mean(tuple(range(-gamma.dim(), 0)), keepdim=True)


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, value = input.chunk(2, dim)
    return gate * gate.sigmoid() * value


def npu_swiglu_backward(grad_output: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    gate, value = input.chunk(2, dim)
    opening = gate.sigmoid()
    slope = opening * (1 + gate * (1 - opening))
    return torch.cat([grad_output * value * slope, grad_output * gate * opening], dim)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    return input * r1 + (_quarter_turn(input, rotary_mode) if rotate is None else input @ rotate) * r2


def npu_rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor]:
    """Only the input's gradient. The kernel fills the others if `r1` or `r2` needs one, which no dump shows."""
    return (grad * r1 - _quarter_turn(grad * r2, rotary_mode),)


def _quarter_turn(tensor: Tensor, mode: str) -> Tensor:
    """Each pair of channels (a, b) as (-b, a)."""
    if mode == "half":
        first, second = tensor.chunk(2, -1)
        return torch.cat([-second, first], -1)
    if mode == "interleave":
        return torch.stack([-tensor[..., 1::2], tensor[..., ::2]], -1).flatten(-2)
    raise NotImplementedError(f"rotary_mode {mode!r}")
