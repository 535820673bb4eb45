"""The demo's two runs."""

from pathlib import Path

import torch

from npu_probe.demo.model import VOCABULARY, RMSNorm, Transformer
from npu_probe.recording.probe import capture

PLANTED_BUG = "one of its nine norms has a wrong eps"


def record(folder: Path, with_bug: bool) -> None:
    torch.manual_seed(0)
    model = Transformer()
    tokens = torch.randint(VOCABULARY, (2, 33))
    if with_bug:
        norms = [module for module in model.modules() if isinstance(module, RMSNorm)]
        norms[5].eps = 1e-2
    with capture(model, folder, overwrite=True):
        model(tokens).backward()
