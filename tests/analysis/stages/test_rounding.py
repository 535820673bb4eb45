"""The model of rounding, on hand-made distances."""

import math
import random

import pytest
import torch

from npu_probe.analysis.distance import Distance, Distances
from npu_probe.analysis.judge.conditioning import Operand, expected_error
from npu_probe.analysis.judge.flips import count_flips, flips_explained, margins_explain
from npu_probe.analysis.judge.outcomes import NOISE, Kind
from npu_probe.analysis.judge.rounding import Expected, TrueZero, allowance, weigh
from npu_probe.analysis.judge.settings import Setting
from tests.analysis.stages.support import X

ZEROS, NEGATIVE, HALF, UNRELATED = (
    Distance(*norms) for norms in ((1, 0, 1), (2, 1, 1), (0.5, 0.5, 1), (math.sqrt(2), 1, 1))
)


@pytest.fixture
def value(contents):
    return contents(X)[0]


def expectations(count):
    draw = random.Random(0)
    return [Expected("", 10 ** draw.uniform(-7, 1), 10 ** draw.uniform(0, 4)) for _ in range(count)]


def test_no_allowance_lets_a_gross_fault_pass(value):
    for expected in expectations(500):
        for distance in (ZEROS, NEGATIVE, HALF, UNRELATED):
            assert not weigh(distance, value, expected).passed, (distance, expected)


def test_the_outcome_is_the_same_from_either_side_and_never_better_for_a_larger_error(value):
    for expected in expectations(100):
        distances = [Distance(2.0**-n, math.hypot(1, 2.0**-n), 1) for n in range(24)]
        outcomes = [weigh(distance, value, expected) for distance in distances]
        assert outcomes == [weigh(distance.swapped(), value, expected) for distance in distances]
        passed = [outcome.passed for outcome in outcomes]
        assert passed == sorted(passed)
        assert all(outcome.error <= allowance(expected)[0] for outcome in outcomes if outcome.passed)


def test_what_only_a_very_wide_rule_excuses_is_unchecked(value):
    kinds = [weigh(Distance(size, 1, 1), value, Expected("", 0.01, 60)).kind for size in (0.2, 0.5, 0.7)]
    assert kinds == [Kind.WITHIN, Kind.UNCHECKED, Kind.OVER]


def test_a_true_zero_must_be_small_in_both_runs_and_unrelated(value):
    def why(distance, zero):
        return weigh(distance, value, Expected("", 0.01, 5, zero=zero)).why

    assert why(UNRELATED, TrueZero(2, 2, 1e-3)) is NOISE
    assert why(UNRELATED, TrueZero(2, 0.5, 1e-3)) is not NOISE
    assert all(why(distance, TrueZero(2, 2, 1e-3)) is not NOISE for distance in (ZEROS, NEGATIVE, HALF))


def test_a_sum_that_cancels_keeps_the_error_of_its_terms_and_an_unknown_operator_does_not():
    term, small = Operand((100,), 10.0, 3.0, 0.01), Operand((100,), 0.1, 0.03, 0.001)
    assert expected_error("aten.sub.Tensor", [term, term], small) == pytest.approx(0.1 * math.sqrt(2))
    assert expected_error("mine.sub.default", [term, term], small) == pytest.approx(0.001)


@pytest.mark.parametrize("error", [1e-3, 1e-2, 5e-2])
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_the_flips_that_an_error_makes_are_explained_and_wrong_choices_are_not(error, task, contents):
    scores = torch.randn(4000, 16)
    noisy = scores + error * torch.randn_like(scores)
    right, flipped, wrong = contents(scores.argmax(1), noisy.argmax(1), scores.argmin(1), task=task)
    counts = [count_flips(each, right, Distances().between(each, right)) for each in (flipped, wrong)]
    assert 0 < counts[0] <= flips_explained(error, 4000, 1) < counts[1]


def test_saved_scores_tell_a_near_tie_from_a_wrong_choice(contents):
    scores = torch.tensor([[1.0, 1.001, 0.0]]), torch.tensor([[1.001, 1.0, 0.0]])
    first, second, third, *saved = contents(*torch.arange(3)[:, None], *scores, task="tensor")
    assert margins_explain((second, first), saved, 0.0) is True
    assert margins_explain((third, first), saved, 0.0) is False


def test_settings_are_numbers_that_change_or_switches():
    assert Setting("eps", 1e-5, 1e-6).change == pytest.approx(0.9)
    assert Setting("dim", -1, 2).change == 0 and not Setting("dim", -1, 2).is_switch
    assert Setting("approximate", "tanh", "none").is_switch
    assert str(Setting("reduction", 1, 2)) == "reduction mean against sum"
