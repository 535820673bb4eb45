"""Small models, and the stages up to the one under test."""

import torch
from torch import nn

from npu_probe.analysis.align.passes import align_runs
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.sides import judge
from npu_probe.analysis.measure.measured import measure
from tests.cases.workloads import Fn

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))


def net(middle=torch.tanh, dtype=torch.float32):
    """Two linear layers, and between them a module whose own code is `middle`."""
    torch.manual_seed(0)
    layers = {"first": nn.Linear(32, 32), "middle": Fn(lambda _, x: middle(x)), "last": nn.Linear(32, 32)}
    return Fn(lambda self, x: self.last(self.middle(self.first(x))), **layers).to(dtype)


def forward(model):
    x = X.to(model.first.weight.dtype)
    return model, lambda: model(x)


def backward(model, factor=1.0):
    x = X.to(model.first.weight.dtype)
    return model, lambda: (model(x).float().square().mean() * factor).backward()


def measured(target, reference):
    return measure(*align_runs(target, reference), {})


def judged(target, reference):
    step = measured(target, reference)
    return step, judge(step, Drift())[0]


def module_call(view, path, phase="forward"):
    (found,) = (r for r in view.records if (r.kind, r.module, r.phase) == ("module", path, phase))
    return found
