"""`compare` and `assert_close` on models and functions."""

import copy
import json
import re
import warnings
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional

import npu_probe
from npu_probe.cli import main
from npu_probe.errors import ConfigError
from tests.following.support import BF16, ids, llama, modules, plant

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 32))


def faulty_net():
    model = net().to(BF16)
    plant(model, "3", 0.01)
    return model


def test_a_one_percent_fault_in_bfloat16_is_found_only_by_following():
    options = {"inputs": (X.to(BF16),)}
    assert modules(npu_probe.compare(faulty_net(), net(), **options)) == ["3"]
    assert npu_probe.compare(faulty_net(), net(), follow=False, **options).passed


@pytest.mark.parametrize("form", ["inputs", "run"])
def test_with_no_reference_a_float32_copy_is_taken(form):
    class Narrow(nn.Module):
        def forward(self, x):
            return (x + 64) - 64

    x = X.to(BF16)
    options = (
        {"inputs": (x,)} if form == "inputs" else {"run": lambda model: model(x).float().square().sum().backward()}
    )
    assert npu_probe.compare(net().to(BF16), **options).verdict == "rounding"
    assert modules(npu_probe.compare(nn.Sequential(*net(), Narrow()).to(BF16), **options)) == ["4"]


def test_models_gradients_inputs_and_random_state_are_left_as_they_were():
    models, x = (net().to(BF16), net()), X.to(BF16).requires_grad_()
    models[1](X).sum().backward()
    before = [(copy.deepcopy(each.state_dict()), [p.grad for p in each.parameters()]) for each in models]
    gradient, state = models[1][0].weight.grad.clone(), torch.get_rng_state()

    def run(model):
        model(x.detach()).float().square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.eval()

    npu_probe.compare(*models, inputs=(x,))
    npu_probe.compare(*models, run=run)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model, (weights, gradients) in zip(models, before, strict=True):
            assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
            assert all(p.grad is each for p, each in zip(model.parameters(), gradients, strict=True))
            assert model.training and not model._forward_pre_hooks
    assert x.grad is None and torch.equal(models[1][0].weight.grad, gradient)
    assert torch.equal(torch.get_rng_state(), state)


def test_functions_are_compared_forward_and_backward():
    def eager(x, weight):
        return functional.rms_norm(x, (32,), weight, 1e-6)

    def fused(x, weight, is_right=True):
        scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        return (x * (scale if is_right else scale.detach()) * weight).to(x.dtype)

    inputs = X.to(BF16).requires_grad_(), torch.ones(32, dtype=BF16)
    assert npu_probe.assert_close(fused, eager, inputs=inputs).passed
    assert npu_probe.compare(fused, inputs=inputs).verdict == "rounding"
    wrong = npu_probe.compare(lambda *given: fused(*given, is_right=False), eager, inputs=inputs)
    assert [culprit.phase for culprit in wrong.culprits] == ["backward"], str(wrong)


def test_dumps_are_kept_only_on_request_and_a_failure_names_its_report(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    npu_probe.assert_close(net().to(BF16), net(), inputs=X.to(BF16))
    assert not list(tmp_path.iterdir())
    with pytest.raises(AssertionError, match="DIVERGED: the runs part in 3") as raised:
        npu_probe.assert_close(faulty_net(), net(), inputs=X.to(BF16))
    report = Path(re.search(r"report +(\S+)$", str(raised.value))[1])
    assert "DIVERGED" in report.read_text().upper() and list(tmp_path.rglob("*.*")) == [report]


def test_the_result_prints_as_the_command_does_and_gives_rows_and_html(tmp_path):
    model, reference = (nn.ModuleDict({"<b>": each})["<b>"] for each in (faulty_net(), net()))
    result = npu_probe.compare(model, reference, inputs={"input": X.to(BF16)}, dump_path=tmp_path)
    dumps = [str(tmp_path / "target"), str(tmp_path / "reference")]
    assert CliRunner().invoke(main, ["compare", *dumps]).output == f"{result}\n"
    ranked = CliRunner().invoke(main, ["compare", *dumps, "--ranking"]).output
    assert re.search(r"SQNR dB.*\n +1\.0e-02 +(39|40)\.\d +forward +3\n", ranked), ranked
    assert json.loads(CliRunner().invoke(main, ["compare", *dumps, "--json"]).output)["ranking"][0]["module"] == "3"
    assert result.rows()[0] == vars(result.ranking[0]) | {"cause": result.culprits[0].cause}
    result.notes.append("<script>")
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()


@pytest.mark.parametrize("follow", [True, False])
def test_accepted_modules_are_noted_and_the_comparison_goes_on(follow):
    def compare(accept):
        model = llama(False, layers=2)
        plant(model, "model.layers.0.mlp.up_proj", 0.001)
        plant(model, "model.layers.1.mlp.up_proj", 0.02)
        return npu_probe.compare(model, llama(False, layers=2), inputs=ids(), accept=accept, follow=follow)

    assert modules(compare("*.0.mlp")) == ["model.layers.1.mlp.up_proj"]
    both = compare(["*.up_proj", "lm_head"])
    assert both.passed and "accepted in model.layers.1.mlp.up_proj" in str(both) and "accept in 'lm_head'" in str(both)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((net,), {}, "either `inputs"),
        ((net, "dump"), {"inputs": X}, "cannot be a str"),
        (("dump",), {}, "with another dump"),
        (("a", "b"), {"inputs": X}, "`inputs` is for models"),
        ((torch.sin,), {"inputs": X, "rtol": 2}, "`rtol` cannot be 2"),
        ((torch.sin,), {"inputs": X, "rtol": 0.1, "exact": True}, "only one of them"),
    ],
)
def test_bad_arguments(arguments, options, words):
    with pytest.raises(ConfigError, match=words):
        npu_probe.compare(*arguments, **options)
