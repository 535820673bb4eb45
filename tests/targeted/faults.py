"""A custom operator that writes past its output, and a fused kernel of three stages."""

import ctypes

import numpy as np
import torch


@torch.library.custom_op("faulty::double_into", mutates_args=("out",))
def double_into(x: torch.Tensor, out: torch.Tensor, overrun: int) -> None:
    out.copy_(2 * x)
    ctypes.memset(out.data_ptr() + out.nbytes, 0, overrun * out.itemsize)


STAGES = [
    {"name": "up", "op": "MatMul", "inputs": {"x": 0, "w1": 1}, "outputs": {"h": 3}},
    {"name": "act", "op": "Gelu", "inputs": {"h": 3}, "outputs": {"a": 4}},
    {"name": "down", "op": "MatMul", "inputs": {"w2": 2, "a": 4}, "outputs": {"y": 5}},
]


@torch.library.custom_op("faulty::mlp", mutates_args=("h", "a", "y", "workspace"))
def fused_mlp(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    h: torch.Tensor,
    a: torch.Tensor,
    y: torch.Tensor,
    workspace: torch.Tensor,
    fault: str,
) -> None:
    activation = {"wrong": torch.nn.functional.silu, "absent": torch.clone}.get(fault, torch.nn.functional.gelu)
    h.copy_(x.double() @ w1.double().T)
    a.copy_(activation(h))
    y.copy_(a.double() @ w2.double().T)
    workspace[0] = torch.nan


class Mlp(torch.nn.Module):
    """With `fault` None, it runs eagerly."""

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.w1, self.w2 = (torch.nn.Parameter(torch.randn(16, 16) / 4) for _ in range(2))
        self._fault = fault

    def forward(self, probe, x):
        if self._fault is None:
            with probe.stage("up"):
                h = x @ self.w1.T
            with probe.stage("act"):
                half = h / 2
                a = half * (1 + torch.erf(h / 2**0.5))
            with probe.stage("down"):
                return a @ self.w2.T
        h, a, y = (torch.empty_like(x) for _ in range(3))
        args = (x, self.w1.detach(), self.w2.detach(), h, a, y, torch.from_numpy(np.random.rand(4)), self._fault)
        with probe.kernel("mlp", STAGES, args):
            fused_mlp(*args)
        return y
