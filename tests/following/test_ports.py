"""A port and its original, of which one follows the other."""

import pytest
import torch

import npu_probe
from tests.cases import mutants, port_mutants, ports
from tests.cases.mutants import Setup

pytestmark = pytest.mark.slow

BLOCK = "decoder.blocks.1"


def in_both_orders(models, **options):
    return [npu_probe.compare(*models[::order], level="L0", **{"run": ports.backward} | options) for order in (1, -1)]


@pytest.mark.parametrize("name", ports.PORTS)
def test_a_healthy_port_passes_in_one_call(name):
    for result in in_both_orders(ports.models(name, torch.bfloat16, torch.float32)):
        assert result.passed and result.followed and result.resolution.by_phase["forward"] < 0.07, str(result)


def test_each_run_keeps_to_its_own_updates():
    """Its square weights have the leader's names and shapes, and are transposed."""
    options = {"run": lambda model: ports.train(model, 2, torch.optim.SGD), "step_on": "optimizer"}
    for result in in_both_orders(ports.models("gpt2"), **options):
        assert result.passed, str(result)


def test_small_faults_are_found_and_none_hides_another():
    models, places = ports.models("serving", torch.bfloat16), ["attn.qkv_proj", "ffn.down_proj"]
    for place in places:
        models.port.get_submodule(f"{BLOCK}.{place}").register_forward_hook(lambda _, given, result: result * 1.02)
    assert npu_probe.compare(*models, run=ports.forward, follow=False).passed
    result, other = in_both_orders(models, run=ports.forward)
    assert {culprit.module for culprit in result.culprits} == {f"{BLOCK}.{place}" for place in places}
    assert {culprit.module.rpartition(".")[2] for culprit in other.culprits} == {
        "q_proj",
        "k_proj",
        "v_proj",
        "down_proj",
    }


def test_a_fault_between_followed_edges_is_not_erased_by_them():
    models = ports.models("serving")
    attention = models.port.get_submodule(f"{BLOCK}.attn")
    attention.register_forward_pre_hook(lambda _, given: (given[0], given[1] * 1.1))
    attention.register_full_backward_pre_hook(lambda _, given: (given[0] * 1.1,))
    for result in in_both_orders(models):
        assert result.verdict == "diverged" and ".1" in result.culprits[0].module, str(result)


@pytest.mark.parametrize(
    "setup", [Setup("serving", "bfloat16", "L0", "tensor"), Setup("gpt2", "bfloat16", "L0", "follow")], ids=" ".join
)
def test_the_sweep_s_gross_faults_are_placed(tmp_path, setup):
    healthy, *faulty = port_mutants.sweep(setup, tmp_path)
    assert healthy.outcomes == ("passed", "passed"), healthy
    assert {score.fault for score in faulty} == set(mutants.GROSS)
    assert [score for score in faulty if not {*score.outcomes} <= {"found", "around"}] == []
