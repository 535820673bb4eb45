"""A compiled run that did less than the eager one, or left other state behind, is no pass."""

import copy

import torch
from torch import nn

import npu_probe
from tests.compiled.support import flushed, probed


def verdicts(first, second):
    return {npu_probe.compare(first, second).verdict, npu_probe.compare(second, first).verdict}


def test_a_compiled_run_makes_one_call_of_three(record):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).requires_grad_(False), torch.randn(8, 16)
    compiled = torch.compile(model, backend="npu_probe", options={"inner": "eager"})
    reference = record(model, lambda: [model(x + i) for i in range(3)])
    assert verdicts(record(compiled, lambda: compiled(x + 0)), reference) <= {"diverged", "inconclusive"}


class Rolling(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.randn(8, 32))

    def forward(self, x, rows):
        self.state[rows] = x
        self.state[1:] = self.state[:-1].clone()
        return self.state.sum(0) + x


@torch.no_grad()
def test_a_compiled_graph_leaves_a_wrong_buffer(record, tmp_path):
    """As Inductor 2.13 does with this module: https://github.com/pytorch/pytorch/issues/198270"""

    def misplacing_rows(graph, _):
        def run(*arguments):
            results = graph(*arguments)
            (state,) = (each for each in arguments if each.shape == (8, 32))
            state[1:] = state[0]
            return results

        return run

    eager, x, rows = Rolling(), torch.randn(2, 32), torch.tensor([0, 3])
    target = copy.deepcopy(eager)
    reference = record(eager, lambda: eager(x, rows))
    probed(target, tmp_path / "compiled", inner=misplacing_rows)(x, rows)
    assert not torch.equal(target.state, eager.state)
    assert verdicts(flushed(tmp_path / "compiled"), reference) <= {"diverged", "inconclusive"}
