from collections import OrderedDict

import torch
from click.testing import CliRunner
from torch import nn

import npu_probe
from npu_probe.cli import main

AWKWARD = ("</script><img src=x onerror=alert(1)>", "=cmd|' /C calc'!A0", "注意力 $data", "<r><b>&</r>")


class Apply(nn.Module):
    def __init__(self, function=torch.tanh):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def model_of(function=torch.tanh, names=("first", "middle", "last")):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), Apply(function), *(nn.Linear(8, 8) for _ in names[2:])]
    return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))


def dump(folder, model, seeds=(0,), **options):
    """A step for each seed, which picks its input."""
    with npu_probe.capture(model, folder, **options) as probe:
        for seed in seeds:
            generator = torch.Generator().manual_seed(seed)
            model(torch.randn(4, 8, generator=generator)).sum().backward()
            model.zero_grad()
            probe.step()
    return folder


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def report(folder, *arguments):
    done = invoke("report", *arguments, "-o", folder / "new" / "report.html")
    assert done.exit_code == 0, done.output
    return folder / "new" / "report.html"
