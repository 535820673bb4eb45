"""The runs of test_megatron.py, apart from Megatron itself, which takes seconds to import."""

from dataclasses import dataclass, replace

import torch

FROZEN, VICTIM = "embedding.position_embeddings.weight", "decoder.layers.0.mlp.linear_fc1.weight"
OVERFLOW_STEP, FAULTY_STEP = 1, 6


@dataclass(frozen=True)
class Setup:
    dtype: torch.dtype = torch.float32
    layers: int = 1
    experts: int | None = None
    tensor: int = 1
    pipeline: int = 1
    chunks: int | None = None
    expert: int = 1
    distributed: bool = False
    overlap: bool = False
    tied: bool = False
    chained: bool = True  # if not, the chain's only member is used alone
    initialize: bool = True  # if not, as when a checkpoint is to be loaded, weights do not say how they are cut
    check: bool = False  # Megatron's own check for NaN, which raises
    clip: float = 0.5
    steps: int = 3


BF16, FP16 = Setup(torch.bfloat16), Setup(torch.float16)
LONG = Setup(distributed=True, steps=FAULTY_STEP + 1)
# Cases with one arrangement of ranks stand together.
CASES = {
    "fp32": Setup(),
    "distributed": Setup(distributed=True),
    "overlapped": Setup(distributed=True, overlap=True),
    "tied": Setup(distributed=True, tied=True, clip=0.0),
    "bf16": BF16,
    "bf16_unchained": replace(BF16, chained=False),
    "bf16_distributed": replace(BF16, distributed=True),
    "fp16": FP16,
    "fp16_distributed": replace(FP16, distributed=True),
    "nan": LONG,
    "spike": LONG,
    "bare": BF16,
    "own_step": BF16,
    "unknown_layout": BF16,
    "swapping": replace(BF16, distributed=True),
    "tensor": Setup(tensor=2),
    "tensor_uninitialised": Setup(tensor=2, initialize=False, clip=0.0),
    "pipeline": Setup(layers=2, pipeline=2, tied=True),
    "chunks": Setup(layers=4, pipeline=2, chunks=2, distributed=True),
    "experts": Setup(experts=4, expert=2, distributed=True),
}
