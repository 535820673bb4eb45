"""A small DeepSpeed run that knows nothing of npu_probe. As a script, it trains for three steps under ZeRO-3."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

MICRO_BATCHES = 2


class Model(nn.Module):
    """Odd sizes make padding, and `gain` is too small for every rank to hold some of it."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.up, self.unused, self.down = nn.Linear(7, 33), nn.Linear(3, 5), nn.Linear(33, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor([0.5]))

    def forward(self, tokens):
        hidden = self.frozen(self.embed(tokens))
        logits = self.gain * self.head(hidden + self.down(self.up(hidden).tanh()))
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def adam(model, kind=torch.optim.AdamW):
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0, "betas": (0.8, 0.9)}]
    return kind(groups, lr=0.01)


def start():
    import deepspeed  # only in the ranks: pytest's own process needs just the model

    # Otherwise each new machine compiles an all-reduce over shared memory.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed("gloo", timeout=timedelta(seconds=120))


def initialize(model, optimizer, config):
    import deepspeed

    common = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=common | config)[0]


def zero(stage, **options):
    """The default buckets take gigabytes."""
    buckets = {"reduce_bucket_size": 200, "allgather_bucket_size": 200}
    return {"zero_optimization": {"stage": stage, **buckets, **options}}


def train_step(engine, step, loss_factor=1):
    generator = torch.Generator().manual_seed(2 * step + int(os.environ["RANK"]))
    losses = []
    for _ in range(MICRO_BATCHES):
        losses.append(engine(torch.randint(11, (16,), generator=generator)))
        engine.backward(losses[-1] * loss_factor)
        engine.step()
    return [loss.item() for loss in losses]


if __name__ == "__main__":
    import deepspeed

    start()
    with deepspeed.zero.Init(dtype=torch.bfloat16):
        model = Model()
    own_adam = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
    engine = initialize(model, None, zero(3) | own_adam | {"bf16": {"enabled": True}})
    for step in range(3):
        train_step(engine, step)
    dist.destroy_process_group()
