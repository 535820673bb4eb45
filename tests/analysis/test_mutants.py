"""Properties of the verdict, over a seeded part of the sweep in benchmarks/mutants.py."""

import itertools

import pytest

from tests.cases import mutants
from tests.cases.mutants import FAULTS, GROSS, Setup

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning"), pytest.mark.xdist_group("mutants")]

SEED = 0
RUNS = [("llama", "bfloat16"), ("bert", "autocast"), ("moe", "float32"), ("conv", "float16"), ("conv", "bfloat16")]
EVIDENCE = [("L0", "statistics"), ("L1", "statistics"), ("mix", "statistics"), ("L0", "tensor"), ("mix", "tensor")]
HEALTHY = [("zoo_gemma2", "bfloat16"), ("zoo_t5", "autocast"), ("zoo_convnext", "float16"), ("zoo_roberta", "float32")]
HEALTHY += [("moe", "bfloat16")]  # rounding sends some of its tokens to other experts


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """The convolutional net is quick, and gets every fault. The transformers get a third of them each."""
    folder, scores = tmp_path_factory.mktemp("mutants"), []
    for (number, (subject, precision)), evidence in itertools.product(enumerate(RUNS), EVIDENCE):
        faults = FAULTS if subject == "conv" else list(FAULTS)[number::3]
        scores += mutants.sweep(Setup(subject, precision, *evidence), folder, SEED, faults=faults, keep=False)
    for run, level in itertools.product(HEALTHY, ("L0", "mix")):
        scores += mutants.sweep(Setup(*run, level, "statistics"), folder, SEED, faults=(), keep=False)
    return scores


def listed(scores):
    return "\n".join(map(str, scores))


def test_every_fault_takes_effect(scores):
    assert {score.mutant.fault for score in scores} == {"healthy", *FAULTS}


def test_no_gross_fault_passes(scores):
    wrong = mutants.gross_faults_that_passed(scores)
    assert len(wrong) == 0, listed(wrong)


def test_no_healthy_pair_is_refused(scores):
    wrong = mutants.healthy_pairs_refused(scores)
    assert len(wrong) == 0, listed(wrong)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_nineteen_gross_faults_in_twenty_are_placed_first(scores, level):
    gross = [score for score in scores if score.mutant.fault in GROSS and score.mutant.setup.level == level]
    missed = [score for score in gross if set(score.outcomes) != {"found"}]
    assert len(missed) <= 0.05 * len(gross), listed(missed)


def test_swapping_the_runs_makes_no_pass(scores):
    wrong = mutants.passed_in_one_order_only(scores)
    assert len(wrong) == 0, listed(wrong)


def test_more_evidence_hides_no_finding(scores):
    wrong = mutants.hidden_by_more_evidence(scores)
    assert len(wrong) == 0, listed(wrong)


def test_no_fault_above_twice_the_worst_resolution_passes(scores):
    wrong = mutants.passed_above_the_resolution(scores)
    assert len(wrong) == 0, listed(wrong)
