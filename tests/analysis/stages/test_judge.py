"""The outcomes and findings of a step."""

import pytest
import torch

from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import Evidence, Kind
from npu_probe.analysis.judge.sides import judge
from tests.analysis.stages.support import backward, forward, judged, measured, module_call, net


def kinds(step, judgement, phase="forward"):
    """The kind of outcome of each module's first result."""
    pairs = (pair for pair in step.pairing.pairs.values() if (pair.target.kind, pair.target.phase) == ("module", phase))
    return {pair.target.module: judgement.outcome(*pair.outputs[0]).kind for pair in pairs}


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_result_is_held_against_the_measured_error_of_its_inputs(level, view):
    target = view(*forward(net(lambda x: x.tanh() * 1.01)), level=level)
    step, judgement = judged(target, view(*forward(net()), level=level))
    assert kinds(step, judgement) == {"first": Kind.EQUAL, "middle": Kind.OVER, "last": Kind.WITHIN, "": Kind.WITHIN}
    assert [finding.record.module for finding in judgement.findings] == ["middle"]


def test_many_operators_add_up_to_no_excuse(view):
    def long(x, factor):
        for _ in range(40):
            x = (x - x.mean()) / x.std()
        return x.tanh() * factor

    def allowed(level):
        target = view(*forward(net(lambda x: long(x, 1.0), torch.bfloat16)), level=level)
        step, judgement = judged(target, view(*forward(net(lambda x: long(x, 1.0))), level=level))
        return judgement.outcome(*step.pairing.pairs[module_call(step.target, "middle")].outputs[0]).allowed

    assert allowed("L0") <= allowed("mix") < 1.5 * allowed("L0") < 0.1


def test_each_measured_value_of_a_healthy_pair_passes_by_a_named_rule(view):
    step, judgement = judged(view(*backward(net(dtype=torch.bfloat16))), view(*backward(net())))
    modules = [pair for pair in step.pairing.pairs.values() if pair.target.kind == "module"]
    outcomes = [judgement.outcome(*port) for pair in modules for port in (*pair.inputs, *pair.outputs)]
    assert len(outcomes) > 20 and not judgement.findings and not judgement.doubts
    assert all(outcome.kind is Kind.WITHIN and outcome.why and outcome.error <= outcome.allowed for outcome in outcomes)


def test_a_difference_that_has_no_effect_is_dropped(view):
    def with_scratch(factor):
        return net(lambda x: torch.where(x.abs() < 100, x.tanh(), x * factor))

    _, judgement = judged(view(*forward(with_scratch(2.0))), view(*forward(with_scratch(3.0))))
    assert not judgement.findings and not judgement.doubts


def test_a_gradient_that_one_run_lacks_is_a_finding_from_either_side(view):
    frozen = net()
    frozen.last.bias.requires_grad_(False)
    views = view(*backward(frozen)), view(*backward(net()))
    for sides in (views, views[::-1]):
        findings = judged(*sides)[1].findings
        assert [(finding.evidence, finding.parameter) for finding in findings] == [(Evidence.ABSENT, "last.bias")]


@pytest.mark.parametrize(("factor", "is_found"), [(1.0, False), (0.0, True), (-1.0, True), (0.5, True)])
def test_the_update_is_judged_and_not_the_parameter(factor, is_found, view):
    def step(factor):
        model, run = backward(net())

        class Scaled(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for name, parameter in model.named_parameters():
                    parameter -= 1e-2 * parameter.grad * (factor if name == "first.weight" else 1.0)

        optimizer = Scaled(model.parameters(), {})
        return view(model, lambda: (run(), optimizer.step()), level="L0")

    findings = judged(step(factor), step(1.0))[1].findings
    assert [(each.evidence, each.parameter) for each in findings] == [(Evidence.UPDATE, "first.weight")] * is_found


def test_judging_leaves_the_past_as_it_was_and_gives_the_same_again(view):
    step, past = measured(view(*backward(net(dtype=torch.bfloat16))), view(*backward(net()))), Drift()
    (first, drift), (second, _) = judge(step, past), judge(step, past)
    assert past == Drift() and first.outcomes == second.outcomes
    assert drift.step == 0 and 0 < drift.activations < 0.02 and set(drift.gradients) >= {"first.weight", "last.bias"}
