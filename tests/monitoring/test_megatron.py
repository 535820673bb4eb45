"""Megatron-Core's own GPT and optimizers on two gloo ranks, against the undivided model in one process."""

import json

import pytest
import torch

import npu_probe
from npu_probe.storage.metrics import INFS, NANS, UNCLIPPED
from tests.monitoring.megatron_cases import CASES, FAULTY_STEP, FROZEN, OVERFLOW_STEP, VICTIM
from tests.monitoring.ranks import assert_whole, facts, launch, merged, require, split_parameters

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("megatron")]  # one launch serves all
STATE = ("grad", "exp_avg", "exp_avg_sq", "update", "param")
FULL_PRECISION = [name for name, setup in CASES.items() if setup.dtype == torch.float32 and setup.steps <= FAULTY_STEP]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require("megatron")
    folder = tmp_path_factory.mktemp("megatron")
    launch("megatron_job", folder)
    return folder


def recorded(folder, case, quantities=STATE):
    return {key: copies for key, copies in merged(folder / case).items() if key[2] in quantities}


def alone(folder, case, quantities=STATE):
    return {key: tensor for key, tensor in facts(folder)[0][case]["alone"].items() if key[2] in quantities}


def megatrons_own(folder, case):
    return facts(folder)[0][case]["plain"]["tensors"]


def assert_all_whole(found, expected, rel):
    assert expected
    assert set(found) == set(expected)
    for key, copies in found.items():
        assert_whole(copies, expected[key], key, rel)


@pytest.mark.parametrize("case", FULL_PRECISION)
def test_merged_figures_match_the_undivided_model(folder, case):
    expected = alone(folder, case)
    assert all(name != FROZEN for _, name, _ in expected)
    if CASES[case].tied and CASES[case].pipeline > 1:  # the last stage trains a copy, under a name of its own
        tied = {key: tensor for key, tensor in expected.items() if "word_embeddings" in key[1]}
        expected |= {(step, "output_layer.weight", quantity): tensor for (step, _, quantity), tensor in tied.items()}
    assert_all_whole(recorded(folder, case), expected, rel=1e-3)
    run = npu_probe.load(folder / case)
    assert (run.complete, run.warnings, run.alerts) == (True, [], [])


@pytest.mark.parametrize("case", ["bf16", "bf16_unchained", "bf16_distributed", "fp16", "fp16_distributed"])
def test_mixed_precision_matches_megatrons_own_masters(folder, case):
    expected = megatrons_own(folder, case.removesuffix("_distributed"))
    found = recorded(folder, case)
    if case.startswith("fp16"):
        found = {key: copies for key, copies in found.items() if key[0] != OVERFLOW_STEP}
    assert_all_whole(found, expected, rel=1e-4)
    assert {row.dtype for copies in found.values() for row, *_ in copies} == {"float32"}
    assert not npu_probe.load(folder / case).warnings


@pytest.mark.parametrize("case", ["distributed", "overlapped", "bf16_distributed", "fp16_distributed", "tensor"])
def test_some_parameter_is_split_across_the_ranks(folder, case):
    assert split_parameters(folder / case)


def test_experts_have_an_optimizer_of_their_own_in_the_chain(folder):
    assert [rank["experts"]["monitored"]["members"] for rank in facts(folder)] == [2, 2]
    holders = {name: row.ranks for (_, name, _), ((row, *_), *_) in recorded(folder, "experts").items()}
    experts = [f"decoder.layers.0.mlp.experts.local_experts.{number}.linear_fc1.weight" for number in range(4)]
    assert [holders[name] for name in experts] == [(0,), (0,), (1,), (1,)]


@pytest.mark.parametrize("case", ["fp32", "distributed", "overlapped"])
def test_a_local_gradient_is_the_sum_of_the_ranks_micro_batches(folder, case):
    found, halves = recorded(folder, case, ["local_grad"]), alone(folder, case, ["halves"])
    assert {key[:2] for key in found} == {key[:2] for key in halves}
    for (step, name, _), copies in found.items():
        assert [row.owner for row, *_ in copies] == [0, 1]
        for copy, expected in zip(copies, halves[step, name, "halves"], strict=True):
            assert_whole([copy], expected, (step, name), rel=1e-3)


@pytest.mark.parametrize("case", ["fp32", "distributed", "tensor", "chunks", "experts"])
def test_the_norm_before_clipping_is_kept(folder, case):
    halves = alone(folder, case, ["halves"])
    assert all(norm > CASES[case].clip for _, norm, _ in facts(folder)[0][case]["plain"]["results"])
    for (step, name, _), copies in recorded(folder, case, ["grad"]).items():
        expected = float(halves[step, name, "halves"].mean(0).norm())
        for _, figures, _ in copies:
            assert figures[UNCLIPPED] == pytest.approx(expected, rel=1e-3), (step, name)


@pytest.mark.parametrize("case", CASES)
def test_the_monitor_changes_no_bit_starts_no_collective_and_leaves_nothing(folder, case):
    for rank in facts(folder):
        on, off = rank[case]["monitored"], rank[case]["plain"]
        assert (on["bits"], repr(on["results"])) == (off["bits"], repr(off["results"]))  # NaN equals itself as text
        assert on["collectives"] == off["collectives"] > 0
        assert on["patched"]
        assert on["restored"]


@pytest.mark.parametrize("case", ["fp16", "fp16_distributed"])
def test_an_overflow_is_a_skipped_step_and_no_alert(folder, case):
    run = npu_probe.load(folder / case)
    assert not run.alerts
    for record in run.records():
        assert ("skipped" in record.flags) == (record.step == OVERFLOW_STEP)
        assert record.op != "grad" or record.returned["loss_scale"] == (256 if record.step <= OVERFLOW_STEP else 128)
    refused = {key[1:]: copies for key, copies in recorded(folder, case).items() if key[0] == OVERFLOW_STEP}
    assert {quantity for _, quantity in refused} == {"grad"}
    assert [name for (name, _), ((_, figures, _), *_) in refused.items() if figures[INFS]] == [VICTIM]


@pytest.mark.parametrize(("case", "kind"), [("nan", "nonfinite"), ("spike", "spike")])
def test_a_planted_fault_is_named_through_clipping(folder, case, kind):
    alerts = npu_probe.load(folder / case).alerts
    assert {(each.kind, each.parameter, each.step) for each in alerts if not each.inherited} == {
        (kind, VICTIM, FAULTY_STEP)
    }


def test_the_parameter_is_named_when_megatrons_own_check_stops_the_run(folder):
    assert all("found NaN in local grad norm" in rank["stopped"] for rank in facts(folder))
    alerts = npu_probe.load(folder / "stopped").alerts
    assert {(each.kind, each.parameter, each.step, each.rank) for each in alerts} == {
        ("nonfinite", VICTIM, 1, rank) for rank in range(2)
    }
    assert all(figures[NANS] == 1 for _, figures, _ in merged(folder / "stopped")[1, VICTIM, "grad"])


def test_a_fork_with_a_step_of_its_own_is_followed(folder):
    assert_all_whole(recorded(folder, "own_step"), megatrons_own(folder, "own_step"), rel=1e-4)
    assert any("without its inner `step`" in each for each in npu_probe.load(folder / "own_step").warnings)


def test_an_unknown_layout_gives_gradients_parameters_and_a_warning(folder):
    found, expected = recorded(folder, "unknown_layout"), megatrons_own(folder, "bf16")
    assert set(found) == {key for key in expected if key[2] in ("grad", "param")}
    for step, (_, norm, _) in enumerate(facts(folder)[0]["bf16"]["plain"]["results"]):
        for key in (key for key in found if key[0] == step):
            unclipped = expected[key] * (norm / CASES["bf16"].clip)
            assert_whole(found[key], unclipped if key[2] == "grad" else expected[key].bfloat16(), key)
    assert any("layout of the optimizer" in each for each in npu_probe.load(folder / "unknown_layout").warnings)


def test_state_that_is_swapped_out_is_left_out_with_a_warning(folder):
    found, expected = recorded(folder, "swapping"), megatrons_own(folder, "bf16")
    assert set(found) == {key for key in expected if key[2] in ("grad", "param")}
    for key, copies in found.items():
        assert_whole(copies, expected[key] if key[2] == "grad" else expected[key].bfloat16(), key)
    assert any("swapped out" in each for each in npu_probe.load(folder / "swapping").warnings)


def test_a_model_without_its_wrappers_lacks_only_local_gradients(folder):
    assert_all_whole(merged(folder / "bare"), megatrons_own(folder, "bf16"), rel=1e-4)
    assert any("local_grad is not recorded" in each for each in npu_probe.load(folder / "bare").warnings)


def test_two_optimizers_are_refused(folder):
    assert all("ChainedOptimizer" in rank["two"] for rank in facts(folder))


def test_npu_probe_attaches_to_a_script_that_is_not_edited(folder, tmp_path):
    (tmp_path / "probe.json").write_text(json.dumps({"dump_path": str(tmp_path / "run"), "monitor": {}}))
    launch("megatron_training", NPU_PROBE=tmp_path / "probe.json")
    expected = alone(folder, "chunks", ("grad", "param", "exp_avg", "exp_avg_sq"))
    assert_all_whole(merged(tmp_path / "run"), expected, rel=1e-3)
    run = npu_probe.load(tmp_path / "run")
    assert (run.complete, run.warnings) == (True, [])
