"""Custom operators as a user would write them, right and wrong. Importing this registers no reference."""

import torch
from torch import Tensor, nn


@torch.library.custom_op("replay_test::double", mutates_args=())
def double(x: Tensor) -> Tensor:
    """Ignores strides."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape) * 2


@torch.library.custom_op("replay_test::row_sum", mutates_args=())
def row_sum(x: Tensor, narrow: bool = True) -> Tensor:
    total = torch.zeros(x.shape[:-1], dtype=torch.bfloat16 if narrow else torch.float32)
    for column in x.unbind(-1):
        total += column
    return total.to(x.dtype)


@torch.library.custom_op("replay_test::spoil_", mutates_args=("x",))
def spoil_(x: Tensor, how: str) -> None:
    """Should add 1."""
    x += 1
    if how == "tail":
        x.view(-1)[-1] += 1
    elif how == "nan":
        x.view(-1)[0] = torch.nan
    elif how == "scale":
        x *= 1.5


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
