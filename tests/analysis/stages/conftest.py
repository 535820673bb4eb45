import pytest
import torch

from npu_probe.analysis.align.view import view_of


@pytest.fixture
def view(record):
    """view(model, run, **options) records one step, and gives it as the first stage gets it."""

    def view(model, run, **options):
        return view_of(record(model, run, **options), 0, 0)

    return view


@pytest.fixture
def contents(record):
    """contents(*tensors) gives each tensor as a dump holds it."""

    def contents(*tensors, task="statistics"):
        model = torch.nn.Identity()
        run = record(model, lambda: [model(tensor) for tensor in tensors], task=task, level="L0")
        return [call.inputs[0].content for call in run.records()]

    return contents
