"""Optimizers that behave as the sources of torch_npu and MindSpeed say theirs do."""

import types

import pytest
import torch

from tests.monitoring.training import loss_of, metrics, mlp, monitored

pytestmark = pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning")


class FusedAdam(torch.optim.Adam):
    def clip_grad_norm_fused_(self, max_norm):
        grads = [parameter.grad for parameter in self.param_groups[0]["params"]]
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        torch._foreach_mul_(grads, min(1.0, max_norm / float(norm)))
        return norm


def test_a_spike_is_seen_before_a_fused_optimizer_clips_it(tmp_path):
    def train(model, optimizer):
        for step in range(12):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            model[2].weight.grad *= 1e4 if step == 10 else 1
            assert optimizer.clip_grad_norm_fused_(max_norm=0.01) > 0.01
            optimizer.step()

    optimizer = FusedAdam((model := mlp()).parameters())
    alerts = monitored(tmp_path, model, optimizer, train).alerts
    assert [(each.kind, each.parameter, each.step) for each in alerts] == [("spike", "2.weight", 10)]
    assert "clip_grad_norm_fused_" not in vars(optimizer)


class MegatronOptimizer:
    """The adapter knows it by this name."""

    def __init__(self, model):
        self.optimizer = torch.optim.Adam(model.parameters())

    def step(self):
        self.optimizer.step()
        return True, None, None


def quantities_of(run, parameter):
    return {name.partition(":")[2] for name in metrics(run, 1) if name.startswith(f"{parameter}:")}


def test_moments_in_host_memory_are_left_out_with_a_warning(tmp_path):
    def step(model, optimizer):
        loss_of(model, 0).backward()
        optimizer.step()

    step(model := mlp(), optimizer := MegatronOptimizer(model))
    for key in ("exp_avg", "exp_avg_sq"):
        optimizer.optimizer.state[model[0].weight][key].swap_tensor = True
    run = monitored(tmp_path, model, optimizer, lambda *both: (step(*both), step(*both)), quantities="grad,exp_avg")
    assert (quantities_of(run, "0.weight"), quantities_of(run, "2.weight")) == ({"grad"}, {"grad", "exp_avg"})
    assert any("swapped out" in each for each in run.warnings)


def test_quantized_gradients_are_left_out_with_a_warning(tmp_path):
    def train(model, optimizer):
        for step in range(2):
            loss_of(model, step).backward()
            weight = model[0].weight
            weight.quant_grad, weight.grad = (weight.grad * 1024).half(), None
            weight.quant_grad.meta = types.SimpleNamespace(scale=torch.tensor(1024.0))
            optimizer.step()

    run = monitored(tmp_path, model := mlp(), MegatronOptimizer(model), train, quantities="grad,param")
    assert (quantities_of(run, "0.weight"), quantities_of(run, "2.weight")) == ({"param"}, {"grad", "param"})
    assert any("Gradients that are quantized" in each for each in run.warnings)
