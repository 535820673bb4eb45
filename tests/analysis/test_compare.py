"""Verdicts, coverage and pairing, on small models."""

import copy
import random

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.layouts.sequences import align
from tests.cases.workloads import Fn


def network(change=lambda y: y):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), Fn(lambda _, x: change(x.tanh())), nn.Linear(32, 8))


@pytest.fixture
def compare(record):
    def compare(target, reference, inputs=None, **options):
        x = torch.randn(16, 32)
        pairs = zip((target, reference), inputs or (x, x), strict=True)
        return npu_probe.compare(
            *(record(m, lambda m=m, x=x: m(x).square().sum().backward(), **options) for m, x in pairs)
        )

    return compare


def test_error_is_exact_with_tensors_and_estimated_without(compare):
    def nudge(y):
        return y + 0.01 * y.flip(0)

    x = torch.randn(16, 32)
    clean = network()[:2](x)
    true = ((nudge(clean) - clean).norm() / clean.norm()).item()
    for task, tolerance in (("tensor", 1e-4), ("statistics", 0.35)):
        (culprit,) = compare(network(nudge), network(), (x, x), task=task).culprits
        assert (culprit.module, culprit.phase, culprit.step, culprit.rank) == ("1", "forward", 0, 0)
        assert culprit.error == pytest.approx(true, rel=tolerance)
        assert culprit.input_error < 1e-5
        assert culprit.code == "return y + 0.01 * y.flip(0)"


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_different_input_and_different_weight_are_told_apart(level, compare):
    (culprit,) = compare(network(), network(), (torch.randn(16, 32), torch.randn(16, 32)), level=level).culprits
    assert culprit.cause == "input"
    changed = network()
    changed[2].weight.data[3, 5] += 0.01
    (culprit,) = compare(changed, network(), level=level).culprits
    assert (culprit.module, culprit.cause, culprit.detail) == ("2", "weight", "The parameter 2.weight differs.")


def test_lone_downcast_is_a_finding_and_autocast_is_not(compare):
    (culprit,) = compare(network(lambda y: y.bfloat16().float()), network()).culprits
    assert (culprit.module, culprit.cause) == ("1", "precision")
    autocast = network()
    autocast.forward = torch.autocast("cpu", torch.bfloat16)(autocast.forward)
    assert compare(autocast, network()).verdict == "rounding"


def test_different_shape_is_a_finding_also_in_a_structure_dump(record):
    model = nn.ReLU()
    dumps = [record(model, lambda x=x: model(x), task="structure") for x in (torch.ones(2), torch.ones(3))]
    assert "shape [2] against [3]" in npu_probe.compare(*dumps).culprits[0].detail


def test_runs_at_different_levels_compare_at_what_both_hold(record):
    model, x = network(), torch.randn(4, 32)
    dumps = {level: record(model, lambda: model(x).sum(), level=level) for level in ("L0", "L1", "mix")}
    assert npu_probe.compare(dumps["L0"], dumps["mix"]).verdict == "identical"
    assert npu_probe.compare(dumps["mix"], dumps["L1"]).verdict == "identical"
    assert npu_probe.compare(dumps["L0"], dumps["L1"]).verdict == "inconclusive"


def test_what_only_one_run_holds_is_never_a_pass(tmp_path, record):
    model, x = network(), torch.randn(4, 32)
    forward = record(model, lambda: model(x))
    with npu_probe.capture(model, tmp_path / "two steps") as probe:
        model(x)
        probe.step()
        model(x)
    with_backward = record(model, lambda: model(x).sum().backward())
    for other, gap in ((tmp_path / "two steps", "has step 1"), (with_backward, "could not be checked")):
        for pair in ((forward, other), (other, forward)):
            result = npu_probe.compare(*pair)
            assert (result.verdict, result.culprits) == ("inconclusive", [])
            assert gap in result.gaps[0]
            with pytest.raises(AssertionError, match=gap):
                npu_probe.assert_close(*pair)
    assert npu_probe.assert_close(forward, forward).coverage.fraction == 1


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_training_in_two_dtypes_is_rounding_and_a_later_bug_is_found(level, tmp_path):
    def train(name, dtype, wrong_from=None):
        model = network().to(dtype)
        optimizer = torch.optim.Adam(model.parameters())
        batches = torch.randn(4, 16, 32).to(dtype)
        with npu_probe.capture(model, tmp_path / name, level=level) as probe:
            for step, x in enumerate(batches):
                if step == wrong_from:
                    model[1].fn = lambda _, x: x.sigmoid()
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                probe.step()
        return tmp_path / name

    reference = train("reference", torch.float64)
    assert npu_probe.compare(train("healthy", torch.float32), reference).verdict == "rounding"
    (culprit,) = npu_probe.compare(train("broken", torch.float32, wrong_from=2), reference).culprits
    assert (culprit.module, culprit.step) == ("1", 2)


def test_shared_module_with_an_extra_call(compare):
    def forward(self, x):
        if self._extra:
            self.act(x[:1])
        return self.act(self.fc(self.act(x)))

    reference = Fn(forward, act=nn.Tanh(), fc=nn.Linear(32, 4), _extra=False)
    target = copy.deepcopy(reference)
    target._extra = True
    assert compare(target, reference).verdict == "identical"


@pytest.mark.parametrize("seed", range(10))
def test_alignment_loses_only_what_was_inserted(seed):
    generator = random.Random(seed)
    original = [generator.randrange(30) for _ in range(3000)]
    longer = list(original)
    for _ in range(20):
        at = generator.randrange(len(longer))
        longer[at:at] = [-1] * generator.choice([1, 2, 600])
    assert [(a, b) for a, b, _ in align(longer, original, [int])] == [(item, item) for item in original]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_huge_negative_data_is_no_mask(task, record):
    model, x = nn.Identity(), -1e10 * (1 + torch.rand(64))
    dumps = [record(model, lambda given=given: model(given), task=task) for given in (2 * x, x)]
    assert npu_probe.compare(*dumps).verdict == "diverged"
