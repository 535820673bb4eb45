"""The main job on a real model."""

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

import npu_probe
from npu_probe.cli import main

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]
IDS = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]])
NORM = "transformer.h.3.ln_2"


def load(**options):
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options).eval()


@pytest.fixture(scope="module")
def model():
    return load()


def train_then_generate(model, folder, **options):
    model.zero_grad()
    with npu_probe.capture(model, folder, **options) as probe:
        model(IDS, labels=IDS).loss.backward()
        probe.step()
        model.generate(IDS, max_new_tokens=3, do_sample=False, pad_token_id=0)
    return str(folder)


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(
    "level", [pytest.param("L0", marks=pytest.mark.exhaustive), pytest.param("L1", marks=pytest.mark.exhaustive), "mix"]
)
def test_equal_runs_are_identical_and_a_changed_eps_is_named(level, task, model, big_folder, monkeypatch):
    first, second = (train_then_generate(model, big_folder / name, level=level, task=task) for name in "ab")
    assert npu_probe.load(first).steps == [0, 1]
    assert npu_probe.compare(first, second).verdict == "identical"
    monkeypatch.setattr(model.get_submodule(NORM), "eps", 1e-6)
    changed = train_then_generate(model, second, level=level, task=task, overwrite=True)
    outcome = CliRunner().invoke(main, ["compare", changed, first])
    assert outcome.exit_code == 1
    assert f"part in {NORM} " in outcome.output
    assert "eps 1e-06 against 1e-05" in outcome.output
    assert "also" not in outcome.output
