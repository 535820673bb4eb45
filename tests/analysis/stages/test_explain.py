"""From findings and outcomes to culprits, gaps and coverage."""

import pytest
import torch

from npu_probe.analysis.distance import Distance
from npu_probe.analysis.explain import gaps
from npu_probe.analysis.explain.coverage import count_coverage
from npu_probe.analysis.explain.culprits import Explainer
from npu_probe.analysis.explain.facts import Facts
from npu_probe.analysis.explain.origins import origins
from npu_probe.analysis.judge.drift import Drift
from npu_probe.analysis.judge.outcomes import Doubt, Evidence, Finding, Judgement
from tests.analysis.stages.support import X, forward, judged, module_call, net


@pytest.fixture
def finding(view):
    """finding(module, time, **fields) is a hand-made one at a module's result."""
    target, reference = view(*forward(net(torch.sin))), view(*forward(net(torch.cos)))

    def finding(module, time, error=0.1, **fields):
        record, partner = module_call(target, module), module_call(reference, module)
        return Finding(record, record.outputs[0], partner.outputs[0], Distance(error, 1, 1), time=time, **fields)

    finding.target = target
    return finding


def test_a_later_finding_is_an_origin_only_if_the_earlier_cannot_explain_it(finding):
    first = finding("first", 1)
    swamped, near = finding("middle", 2, input_error=0.1), finding("middle", 3, allowed=0.05)
    far, setting = finding("last", 4, allowed=0.001), finding("", 5, input_error=0.5, evidence=Evidence.SETTING)
    assert origins(Judgement(findings=[setting, far, near, swamped, first])) == ([first, far, setting], [])


def test_a_doubt_counts_only_before_every_finding(finding):
    early, late = finding("first", 1, doubt=Doubt.PADDING), finding("last", 3, doubt=Doubt.PADDING)
    found = finding("middle", 2)
    assert origins(Judgement(findings=[found], doubts=[late])) == ([found], [])
    assert origins(Judgement(findings=[found], doubts=[early, late])) == ([found], [early])


@pytest.mark.parametrize("doubt", Doubt)
def test_each_gap_has_a_source_line_and_a_command(doubt, finding):
    text = gaps.of_doubt(finding("middle", 1, doubt=doubt), finding.target)
    assert "support.py:" in text and f"npu-probe show {finding.target.path} --step 0" in text


@pytest.mark.parametrize(
    ("middle", "op", "cause"),
    [
        (lambda x: x.tanh().mul(3.0), "aten.mul.Tensor", "argument"),
        (lambda x: x.tanh().mul(1.0).neg(), "aten.neg.default", "scale"),
        (lambda x: x.tanh().mul(1.0).flip(0), "aten.flip.default", "order"),
        (lambda x: x.tanh().mul(1.0).square(), "aten.pow.Tensor_Scalar", "operators"),
        (lambda x: x.tanh().mul(1.0).log(), "aten.log.default", "nonfinite"),
        (lambda x: x.tanh().mul(1.0).half().float(), "aten._to_copy.default", "precision"),
        (lambda x: x.tanh().mul(1.0) + torch.rand_like(x), "aten.rand_like.default", "random"),
    ],
)
def test_a_finding_at_an_edge_is_narrowed_to_an_operator_and_given_a_cause(middle, op, cause, view):
    step, judgement = judged(view(*forward(net(middle))), view(*forward(net(lambda x: x.tanh().mul(1.0)))))
    culprit = Explainer(Facts(step, judgement, Drift())).explain(origins(judgement)[0][0])
    assert (culprit.module, culprit.op, culprit.cause, culprit.input_error) == ("middle", op, cause, 0.0)


def test_coverage_counts_each_call_once_and_names_what_nothing_checked(view):
    model = net()
    same = judged(view(*forward(net(lambda x: x.tanh().clone() * 1))), view(*forward(model)))
    coverage, unchecked, _ = count_coverage(*same)
    assert coverage.total == sum(len(side.records) for side in same[0].views)
    assert coverage.covered >= 2 and coverage.fraction == 1 and not unchecked
    more = judged(view(*forward(model)), view(model, lambda: model(X).softmax(-1)))
    coverage, unchecked, _ = count_coverage(*more)
    assert coverage.uncovered == 1 and [(side, record.op) for side, record in unchecked] == [
        (1, "aten._softmax.default")
    ]
