"""What the tests of token layouts share."""

import contextlib

import pytest
import torch

import npu_probe
from tests.cases import token_layouts as layouts


@pytest.fixture
def compare(tmp_path):
    """Records two ways to run a model. The answer must not depend on which of them is the target."""

    def compare(model, target, reference=layouts.INFERENCE["right"], bug=None, grad=False, **options):
        for name, run, context in (("target", target, bug), ("reference", reference, None)):
            model.zero_grad()
            capture = npu_probe.capture(
                model, tmp_path / name, overwrite=True, **{"task": "tokens", "level": "L0"} | options
            )
            with context or contextlib.nullcontext(), capture, torch.set_grad_enabled(grad):
                run(model)
        result = npu_probe.compare(tmp_path / "target", tmp_path / "reference")
        assert npu_probe.compare(tmp_path / "reference", tmp_path / "target").verdict == result.verdict
        return result

    return compare


@contextlib.contextmanager
def inside(module, change):
    """Puts a bug into a module's own code: `change(forward, *args, **kwargs)`."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward, *args, **kwargs)
    yield
    del module.forward


def first(result):
    return [(each.module, each.sequence, each.position) for each in result.culprits[:1]]
