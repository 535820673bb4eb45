"""Real DeepSpeed on two gloo ranks, against one process that applies the same gradients."""

import functools
import json
import os

import pytest
import torch

import npu_probe
from npu_probe.storage.metrics import NANS, UNCLIPPED
from tests.monitoring import deepspeed_job as job
from tests.monitoring.deepspeed_training import MICRO_BATCHES, Model, adam
from tests.monitoring.ranks import assert_whole, facts, launch, merged, require, split_parameters
from tests.support import run_script

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed")]  # one launch serves all
CASES = job.CASES | (job.COMPILED if os.environ.get("NPU_PROBE_TEST_DEEPSPEED_KERNELS") else {})
TRAINED = [name for name, parameter in Model().named_parameters() if parameter.requires_grad]
UNUSED = {"unused.weight", "unused.bias"}
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module", autouse=True)
def needs_deepspeed():
    require("deepspeed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    launch("deepspeed_job", folder, *CASES)
    return folder


@functools.cache
def reference(folder, case):
    """What one process gets from the gradients that entered DeepSpeed, by step, parameter and quantity."""
    torch.manual_seed(0)
    config, clipping = CASES[case].config, CASES[case].clipping
    model = Model().to(torch.bfloat16 if "bf16" in config else torch.half if "fp16" in config else torch.float).float()
    optimizer, parameters, expected = adam(model), {name: model.get_parameter(name) for name in TRAINED}, {}
    if CASES[case].wrapper.startswith("FP16"):  # these create the state with a step on zeros
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    log = [entry for rank in facts(folder) for entry in rank[case]["on"]["gradients"]]
    for step in range(job.STEPS):
        for name, parameter in parameters.items():
            parameter.grad = sum((g for *key, g in log if key == [step, name]), torch.zeros_like(parameter)) / 2
            expected[step, name, "unclipped"] = expected[step, name, "grad"] = parameter.grad.clone()
        if any(parameter.grad.isnan().any() for parameter in parameters.values()):
            continue
        if clipping:
            assert torch.nn.utils.clip_grad_norm_(parameters.values(), clipping) > clipping
        optimizer.step()
        for name, parameter in parameters.items():
            state, (first, second) = optimizer.state[parameter], (0.9, 0.999) if parameter.ndim == 2 else (0.8, 0.9)
            m, v, count = state["exp_avg"], state["exp_avg_sq"], state["step"]
            update = m / (1 - first**count) / ((v / (1 - second**count)).sqrt() + 1e-8)
            tensors = {"grad": parameter.grad, "param": parameter, "exp_avg": m, "exp_avg_sq": v, "update": update}
            expected |= {(step, name, quantity): tensor.detach().clone() for quantity, tensor in tensors.items()}
    return expected


def stage(case):
    return CASES[case].config.get("zero_optimization", {}).get("stage", 0)


def is_zero(case):
    return CASES[case].wrapper in (job.ZERO, job.ZERO_3)


@each_case
def test_merged_shards_match_one_process(folder, case):
    found = {key: copies for key, copies in merged(folder / case).items() if key[2] != "local_grad"}
    expected = {key: tensor for key, tensor in reference(folder, case).items() if key[2] != "unclipped"}
    absent = {key for key in expected if is_zero(case) and key[1] in UNUSED and key[2] == "grad"}
    assert set(found) == set(expected) - absent
    for key, copies in found.items():
        assert {row.shape for row, *_ in copies} == {expected[key].shape}
        if case == "autocast" and key[0] == job.OVERFLOW_STEP:  # the engine clips before the scaler refuses
            assert all(figures[NANS] for _, figures, _ in copies)
        else:
            assert_whole(copies, expected[key], key)
    assert bool(split_parameters(folder / case)) == (stage(case) > 0)
    run = npu_probe.load(folder / case)
    assert run.complete
    assert not run.warnings


# With round-robin gradients, what DeepSpeed gathers differs from the run in one process too.
@pytest.mark.parametrize("case", [case for case in CASES if stage(case) and case != "zero2-round-robin"])
def test_merged_shards_match_the_tensors_that_deepspeed_gathers(folder, case):
    whole = facts(folder)[0][case]["on"]["whole"]
    assert len(whole) == 3 * len(TRAINED)
    for key, tensor in whole.items():
        assert_whole(merged(folder / case)[(job.STEPS - 1, *key)], tensor, key, rel=1e-5)


def test_the_stages_of_a_pipeline_make_up_the_model(folder):
    model = torch.nn.Sequential(*job.layers())
    for inputs, labels in job.batches():
        (torch.nn.functional.mse_loss(model(inputs), labels) / MICRO_BATCHES).backward()
    found = merged(folder / "pipeline")
    assert {name for _, name, _ in found} == set(dict(model.named_parameters()))
    for name, parameter in model.named_parameters():
        assert_whole(found[0, name, "grad"], parameter.grad, name)
    assert not npu_probe.load(folder / "pipeline").warnings


def test_a_second_engine_is_named_and_the_first_is_followed_through_a_checkpoint(folder):
    run = npu_probe.load(folder / "two")
    assert (run.steps, run.complete) == ([0, 1], True)
    assert run.warnings
    assert all("follows one DeepSpeed engine" in warning for warning in run.warnings)
    before, after = ({key[1:] for key in merged(folder / "two") if key[0] == step} for step in run.steps)
    assert before == after


def test_a_destroyed_engine_of_the_same_module_is_passed_over(folder):
    assert {name for _, name, quantity in merged(folder / "again") if quantity == "exp_avg"} == set(TRAINED)


def test_an_engine_that_cannot_be_found_is_asked_for(folder):
    assert all("Give the engine" in rank["hidden"] for rank in facts(folder))


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.clipping])
def test_the_norm_before_clipping_is_kept(folder, case):
    for (step, name, quantity), copies in merged(folder / case).items():
        for _, figures, _ in copies if quantity == "grad" else ():
            expected = float(reference(folder, case)[step, name, "unclipped"].norm().nan_to_num(torch.inf))
            assert figures[UNCLIPPED] == pytest.approx(expected, rel=1e-4), (step, name)


@each_case
def test_a_local_gradient_is_what_the_rank_gave_to_the_last_reduction(folder, case):
    found = {key[:2]: copies for key, copies in merged(folder / case).items() if key[2] == "local_grad"}
    assert set(found) == {(step, name) for step in range(job.STEPS) for name in set(TRAINED) - UNUSED}
    for (step, name), copies in found.items():
        assert [row.owner for row, *_ in copies] == [0, 1]
        for copy, rank in zip(copies, facts(folder), strict=True):
            shares = [grad for *key, grad in rank[case]["on"]["gradients"] if key == [step, name]]
            assert len(shares) == MICRO_BATCHES
            assert_whole([copy], shares[-1] if stage(case) >= 2 else sum(shares), (step, name))


@each_case
def test_skipped_steps_and_loss_scales_are_recorded(folder, case):
    scales = facts(folder)[0][case]["on"]["scales"]
    for record in npu_probe.load(folder / case).records():
        assert ("skipped" in record.flags) == (CASES[case].overflows and record.step == job.OVERFLOW_STEP)
        assert record.op != "grad" or record.returned.get("loss_scale", 1) == scales[record.step]
    if scales[0] > 1 and CASES[case].overflows:
        assert scales[job.OVERFLOW_STEP + 1] == scales[0] / 2
        assert not npu_probe.load(folder / case).alerts  # an overflow is the scaler's daily work


@each_case
def test_the_monitor_changes_no_bit_starts_no_collective_and_leaves_nothing(folder, case):
    for rank in facts(folder):
        on, off = rank[case]["on"], rank[case]["off"]
        assert on["bits"] == off["bits"]
        assert on["collectives"] == off["collectives"] > 0
        before, after = on["installed"]
        assert before == after


@pytest.mark.parametrize("case", job.ALERTED)
def test_alerts_see_through_clipping(folder, case):
    alerts = npu_probe.load(folder / f"{case}-alerts").alerts
    named = {(alert.kind, alert.parameter, alert.step) for alert in alerts if not alert.inherited}
    assert named == {("spike", job.SPIKED, job.SPIKE_STEP), ("nonfinite", job.POISONED, job.NAN_STEP)}


def test_local_gradients_tell_which_rank_made_a_nan_in_an_early_micro_batch(folder):
    alerts = npu_probe.load(folder / "zero2-local").alerts
    assert {alert.rank: alert.inherited for alert in alerts} == {0: True, 1: False}


@pytest.mark.parametrize(("case", "quantities"), [("fp16", {"grad", "param"}), ("zero3", {"param"})])
def test_an_unknown_wrapper_gives_what_can_be_had_and_a_warning(folder, case, quantities):
    run = npu_probe.load(folder / f"{case}-unknown")
    assert any("Homemade" in warning for warning in run.warnings)
    skipped = {record.step for record in run.records() if "skipped" in record.flags}
    assert skipped == ({job.OVERFLOW_STEP} if CASES[case].overflows else set())
    found, expected = merged(folder / f"{case}-unknown"), reference(folder, case)
    assert {key[1:] for key in found} == {(name, quantity) for name in TRAINED for quantity in quantities}
    for (step, name, quantity), copies in found.items():
        if quantity == "grad":
            assert_whole(copies, expected[step, name, "unclipped"], (step, name))
        elif step == 0:
            assert_whole(copies, expected[step, name, "param"].to(getattr(torch, copies[0][0].dtype)), name)


def test_npu_probe_attaches_to_a_script_that_is_not_edited(tmp_path):
    (tmp_path / "probe.json").write_text(json.dumps({"dump_path": str(tmp_path / "run"), "monitor": {}}))
    launch("deepspeed_training", NPU_PROBE=tmp_path / "probe.json")
    run = npu_probe.load(tmp_path / "run")
    assert (run.ranks, run.steps, run.complete, run.warnings) == ([0, 1], [0, 1, 2], True, [])
    for quantity in ("grad", "param", "exp_avg", "exp_avg_sq"):
        names = {name for step, name, each in merged(tmp_path / "run") if (step, each) == (0, quantity)}
        assert names >= set(TRAINED) - UNUSED


def test_the_adapter_does_not_import_deepspeed(tmp_path):
    source = """
        import importlib.util, sys, torch, npu_probe
        model = torch.nn.Linear(2, 2)
        npu_probe.monitor(model, torch.optim.Adam(model.parameters()), "run").close()
        assert "npu_probe.monitoring.adapters.deepspeed" in sys.modules
        assert importlib.util.find_spec("deepspeed") and "deepspeed" not in sys.modules
    """
    run_script(tmp_path, source)
