"""The demo's two runs."""

from pathlib import Path

import torch

from npu_probe.demo.model import VOCABULARY, FastGELU, Transformer
from npu_probe.recording.probe import capture

PLANTED_BUG = "one of its four GELUs is a cheaper formula, which is about 1% off"
FAULTY_MODULE = "blocks.2.mlp.1"


def record(
    target: Path,
    reference: Path,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    is_faulty: bool = True,
) -> None:
    """A run in half precision, and a right one in float32 on the CPU that follows it."""
    for folder in (target, reference):
        torch.manual_seed(0)
        model, tokens = Transformer(), torch.randint(VOCABULARY, (2, 33))
        if folder is target:
            if is_faulty:
                model.set_submodule(FAULTY_MODULE, FastGELU())
            model, tokens = model.to(device, dtype), tokens.to(device)
        with capture(model, folder, task="tensor", follow=None if folder is target else target, overwrite=True):
            model(tokens).backward()
