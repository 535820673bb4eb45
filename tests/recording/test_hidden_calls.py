"""Steps that begin inside inference mode, and models inside compiled functions."""

import pytest
import torch
from torch import nn

import npu_probe
from tests.support import find


def test_steps_may_begin_inside_inference_mode(record):
    model = nn.Linear(2, 2)

    def run():
        for _ in range(5):
            torch.inference_mode()(model)(torch.ones(1, 2)).cos()

    dump = record(model, run, step_on="forward", steps=[0, 2, 3])
    assert [each.step for each in find(dump, "aten.cos")] == [0, 2, 3]


def test_probe_may_close_inside_inference_mode(tmp_path):
    probe = npu_probe.capture(tmp_path)
    with torch.inference_mode():
        torch.ones(1)
        probe.close()
    assert torch.ones(1).cos().item() == pytest.approx(0.5403, abs=1e-4)


def test_a_model_inside_a_compiled_function_is_no_pass(record):
    model = nn.Sequential(nn.Linear(2, 2))
    compiled = torch.compile(lambda x: model(x), backend="eager")
    with pytest.warns(npu_probe.ProbeWarning, match="runs a model"):
        dump = record(model, lambda: compiled(torch.ones(1, 2)))
    assert npu_probe.compare(dump, dump).verdict == "inconclusive"
