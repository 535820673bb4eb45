"""A quantised model against its original: which layers lose most, and which one is broken."""

import copy
import importlib
import os

import pytest
import torch
from torch import nn
from torch.nn import functional

import npu_probe
from tests import vendor
from tests.following.support import ids, llama, modules
from tests.support import IS_OLDER_TORCH, ROOT, run_script

# Scales along the wrong axis of a square weight, and stale scales that are three times too small.
BUGS = {"axis": "model.layers.1.self_attn.o_proj", "clip": "model.layers.2.mlp.down_proj"}


class Int8Linear(nn.Module):
    def __init__(self, linear, bug):
        super().__init__()
        weight = linear.weight.detach()
        scale = weight.abs().amax(1, keepdim=True) / 127 / (3 if bug == "clip" else 1)
        self.register_buffer("integers", (weight / scale).round().clamp(-127, 127).to(torch.int8))
        self.register_buffer("scale", scale.T if bug == "axis" else scale)

    def forward(self, x):
        return functional.linear(x, self.integers.to(x.dtype) * self.scale)


def original():
    model = llama(False, layers=3, initializer_range=0.05).eval()
    for name, parameter in model.named_parameters():
        parameter.data *= torch.rand(len(parameter), 1) + 0.5 if "proj" in name else 1.0
    return model


def quantised(model, kind, bug):
    model = copy.deepcopy(model)
    for name, linear in [each for each in model.named_modules() if each[0].endswith("proj")]:
        here = bug if BUGS.get(bug) == name else None
        narrow = Int8Linear(linear, here)
        if kind == "module":
            model.set_submodule(name, narrow)
        elif kind == "fake" or here:
            linear.weight.data = narrow.integers * narrow.scale
    if kind == "torchao":
        quantization = importlib.import_module("torchao.quantization")
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}) if kind == "dynamic" else model


def compare(kind, bug, **options):
    model = original()
    return npu_probe.compare(quantised(model, kind, bug), model, run=torch.no_grad()(lambda m: m(ids())), **options)


KINDS = ["module", "fake", "dynamic"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_model_passes_and_its_quantised_layers_lose_most(kind):
    result = compare(kind, None, rtol=0.08)
    assert result.passed, str(result)
    assert all(each.module.endswith(("proj", "lm_head")) and 25 < each.sqnr < 55 for each in result.ranking[:21])


@pytest.mark.parametrize("kind", KINDS)
def test_a_tolerance_below_what_the_format_loses_is_kept(kind):
    result = compare(kind, None, rtol=0.002)
    assert result.ranking[0].module in modules(result), str(result)


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_broken_layer_is_the_only_culprit_or_without_a_tolerance_the_first(kind, bug):
    result = compare(kind, bug, rtol=0.08)
    assert modules(result) == [BUGS[bug]] and result.ranking[0].module == BUGS[bug], str(result)
    assert modules(compare(kind, bug))[0] == BUGS[bug]


@pytest.mark.slow
@pytest.mark.skipif(IS_OLDER_TORCH, reason="this torchao needs a newer torch")
def test_torchao(tmp_path):
    """In a process of its own, because transformers imports torchao wherever it is installed."""
    source = """
        from tests.following import test_quantised as tests

        tests.test_a_healthy_model_passes_and_its_quantised_layers_lose_most("torchao")
        for bug in tests.BUGS:
            tests.test_the_broken_layer_is_the_only_culprit_or_without_a_tolerance_the_first("torchao", bug)
        print("all answered")
    """
    path = os.pathsep.join(map(str, (ROOT, vendor.unpacked("torchao==0.18.0"))))
    assert "all answered" in run_script(tmp_path, source, PYTHONPATH=path).stdout
