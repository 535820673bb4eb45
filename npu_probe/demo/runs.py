"""The demo's two runs."""

from pathlib import Path

import torch

from npu_probe.demo.model import VOCABULARY, FastGELU, Transformer
from npu_probe.recording.probe import capture

PLANTED_BUG = "one of its four GELUs is a cheaper formula, which is about 1% off"


def record(target: Path, reference: Path) -> None:
    """A faulty run in bfloat16, and a right one in float32 that follows it."""
    for folder in (target, reference):
        torch.manual_seed(0)
        model, tokens = Transformer(), torch.randint(VOCABULARY, (2, 33))
        if folder is target:
            model.set_submodule("blocks.2.mlp.1", FastGELU())
            model.bfloat16()
        with capture(model, folder, task="tensor", follow=None if folder is target else target, overwrite=True):
            model(tokens).backward()
