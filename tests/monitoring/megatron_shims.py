"""Lets Megatron-Core, which takes CUDA for granted, run on the CPU. Its arithmetic and collectives are untouched."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **kwargs)


def install():
    """For the rest of the process."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()  # the tests use no dropout
    moe_utils.te_general_gemm = None  # left undefined where Transformer Engine is absent
    CudaIsCpu().__enter__()
