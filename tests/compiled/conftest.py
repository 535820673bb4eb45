import pytest
import torch

from npu_probe import Probe


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    for probe in list(Probe.open_probes):
        probe.close()
    torch._dynamo.reset()
