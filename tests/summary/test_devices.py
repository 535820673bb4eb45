import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.summary import on_device


@pytest.mark.slow
def test_fake_npu():
    command = [sys.executable, "-m", on_device.__name__]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.accelerator
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an NPU or a CUDA device")
@pytest.mark.parametrize("check", on_device.CHECKS)
def test_real_device(check):
    check(on_device.samples(torch.accelerator.current_accelerator()))
