"""`seed_all`. Unlike the probe, it changes the run: that is what it is called for."""

import functools
import os
import random
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from npu_probe.errors import ConfigError, warn

_REPEATABLE_ON_ASCEND = {
    "HCCL_DETERMINISTIC": "True",
    "LCCL_DETERMINISTIC": "1",
    "CLOSE_MATMUL_K_SHIFT": "1",
    "ATB_LLM_LCOC_ENABLE": "0",
}


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy and every device. `mode` asks for deterministic algorithms."""
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise ConfigError(f"`seed` cannot be {seed!r}. Give an integer from 0 to {2**32 - 1}.")
    os.environ["PYTHONHASHSEED"] = str(seed)  # for child processes
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(mode)
    if hasattr(torch, "npu"):
        os.environ.update(_REPEATABLE_ON_ASCEND)
    if torch.cuda.is_available():
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if rm_dropout:
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
            setattr(functional, name, _without_dropping(getattr(functional, name)))
    if is_enhanced:
        warn("`is_enhanced` is not honoured: generators are seeded once, not before each random call.")


def _without_dropping(dropout: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(dropout)
    def keep_all(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
        return dropout(input, 0.0, training, inplace)

    return keep_all
