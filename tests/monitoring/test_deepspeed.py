"""Real DeepSpeed on two gloo ranks, against one process that applies the same gradients."""

import functools
import importlib.util
import json
import math
import os
import socket
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch

import npu_probe
from npu_probe.storage.merging import Tables
from npu_probe.storage.metrics import NORM
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import sketch_vector
from tests.monitoring import deepspeed_job as job
from tests.monitoring.deepspeed_training import MICRO_BATCHES, Model, adam
from tests.support import environment, run_script

pytestmark = pytest.mark.slow
CASES = job.CASES | (job.COMPILED if os.environ.get("NPU_PROBE_TEST_DEEPSPEED_KERNELS") else {})
TRAINED = [name for name, parameter in Model().named_parameters() if parameter.requires_grad]
UNUSED = {"unused.weight", "unused.bias"}
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module", autouse=True)
def needs_deepspeed():
    if importlib.util.find_spec("deepspeed") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("deepspeed is missing: install the `test` extra")


def launch(module, *arguments, **variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", "-m", f"tests.monitoring.{module}", *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = environment(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME=loopback, **variables)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    launch("deepspeed_job", folder, *CASES)
    return folder


@functools.cache
def facts(folder):
    return [torch.load(folder / f"facts{rank}.pt") for rank in range(2)]


@functools.cache
def records(path):
    """By step, parameter and quantity: what each rank recorded."""
    found = defaultdict(list)
    for record in npu_probe.load(path).records():
        found[record.step, *record.name.split(":")].append(record)
    return dict(found)


def assert_holds(parts, expected, what):
    """Parts with equal offsets are replicas. The others must tile the tensor, and add up to its norm and sketch."""
    values = {(value.shard.offsets[0] if value.shard else 0): value for value in (part.outputs[0] for part in parts)}
    edges = np.cumsum([0, *(math.prod(values[start].shape) for start in sorted(values))])
    assert [*sorted(values), expected.numel()] == list(edges), what
    assert {value.shard.global_shape if value.shard else value.shape for value in values.values()} == {expected.shape}
    whole = summarize(expected)
    assert sum(value.nan_count for value in values.values()) == whole.nan_count, what
    if whole.nan_count < expected.numel():
        assert math.hypot(*(value.norm for value in values.values())) == pytest.approx(whole.norm, rel=1e-4), what
        sketch = sum(sketch_vector(value.content.summary) for value in values.values())
        assert np.linalg.norm(sketch - sketch_vector(whole)) <= 1e-4 * whole.norm, what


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
    found = {key: parts for key, parts in records(folder / case).items() if key[2] != "local_grad"}
    expected = {key: tensor for key, tensor in reference(folder, case).items() if key[2] != "unclipped"}
    absent = {key for key in expected if is_zero(case) and key[1] in UNUSED and key[2] == "grad"}
    assert set(found) == set(expected) - absent
    for key, parts in found.items():
        if case == "autocast" and key[0] == job.OVERFLOW_STEP:  # the engine clips before the scaler refuses
            assert all(part.outputs[0].nan_count for part in parts)
        else:
            assert_holds(parts, expected[key], key)
    is_split = any(part.outputs[0].shard for parts in found.values() for part in parts)
    assert is_split == (stage(case) > 0)
    run = npu_probe.load(folder / case)
    assert run.complete
    assert not run.warnings


def merged_norms(path, step):
    table = Tables(npu_probe.load(path)).read(step)
    assert not table.layout.partial.any()
    return {table.rows[at].metric[:2]: table.figures[at, NORM] for at in table.once}


@pytest.mark.parametrize("case", [case for case in CASES if stage(case)])
def test_merged_norms_match_the_tensors_that_deepspeed_gathers(folder, case):
    norms, whole = merged_norms(folder / case, job.STEPS - 1), facts(folder)[0][case]["on"]["whole"]
    assert len(whole) == 3 * len(TRAINED)
    for key, tensor in whole.items():
        assert norms[key] == pytest.approx(float(tensor.norm()), rel=1e-5), key


def test_the_stages_of_a_pipeline_make_up_the_model(folder):
    model = torch.nn.Sequential(*job.layers())
    for inputs, labels in job.batches():
        (torch.nn.functional.mse_loss(model(inputs), labels) / MICRO_BATCHES).backward()
    norms = {name: norm for (name, quantity), norm in merged_norms(folder / "pipeline", 0).items() if quantity == "grad"}
    assert norms == pytest.approx({name: float(p.grad.norm()) for name, p in model.named_parameters()}, rel=1e-5)


def test_a_second_engine_is_named_and_the_first_is_followed_through_a_checkpoint(folder):
    run = npu_probe.load(folder / "two")
    assert (run.steps, run.complete) == ([0, 1], True)
    assert run.warnings
    assert all("follows one DeepSpeed engine" in warning for warning in run.warnings)
    assert merged_norms(folder / "two", 1).keys() == merged_norms(folder / "two", 0).keys()


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.clipping])
def test_the_norm_before_clipping_is_kept(folder, case):
    for (step, name, quantity), parts in records(folder / case).items():
        if quantity == "grad":
            norms = {part.outputs[0].shard: part.returned["norm_before_clipping"] for part in parts}
            expected = float(reference(folder, case)[step, name, "unclipped"].norm())
            assert math.hypot(*norms.values()) == pytest.approx(expected, rel=1e-4, nan_ok=True), (step, name)


@each_case
def test_a_local_gradient_is_what_the_rank_gave_to_the_last_reduction(folder, case):
    found = {key[:2]: parts for key, parts in records(folder / case).items() if key[2] == "local_grad"}
    assert set(found) == {(step, name) for step in range(job.STEPS) for name in set(TRAINED) - UNUSED}
    for (step, name), parts in found.items():
        assert [part.rank for part in parts] == [0, 1]
        for part, rank in zip(parts, facts(folder), strict=True):
            shares = [grad for *key, grad in rank[case]["on"]["gradients"] if key == [step, name]]
            assert len(shares) == MICRO_BATCHES
            assert_holds([part], shares[-1] if stage(case) >= 2 else sum(shares), (step, name))


@each_case
def test_skipped_steps_and_loss_scales_are_recorded(folder, case):
    scales = facts(folder)[0][case]["on"]["scales"]
    for (step, _, quantity), parts in records(folder / case).items():
        for part in parts:
            assert ("skipped" in part.flags) == (CASES[case].overflows and step == job.OVERFLOW_STEP)
            assert quantity != "grad" or part.returned.get("loss_scale", 1) == scales[step]
    if scales[0] > 1:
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


@pytest.mark.parametrize(("case", "quantities"), [("fp16", {"grad", "param"}), ("zero3", {"param"})])
def test_an_unknown_wrapper_gives_what_can_be_had_and_a_warning(folder, case, quantities):
    assert any("Homemade" in warning for warning in npu_probe.load(folder / f"{case}-unknown").warnings)
    found, expected = records(folder / f"{case}-unknown"), reference(folder, case)
    assert {key[1:] for key in found} == {(name, quantity) for name in TRAINED for quantity in quantities}
    for (step, name, quantity), parts in found.items():
        assert ("skipped" in parts[0].flags) == (CASES[case].overflows and step == job.OVERFLOW_STEP)
        if quantity == "grad":
            assert_holds(parts, expected[step, name, "unclipped"], (step, name))
        elif step == 0:
            assert_holds(parts, expected[step, name, "param"].to(getattr(torch, parts[0].outputs[0].dtype)), name)


def test_npu_probe_attaches_to_a_script_that_is_not_edited(tmp_path):
    (tmp_path / "probe.json").write_text(json.dumps({"dump_path": str(tmp_path / "run"), "monitor": {}}))
    launch("deepspeed_training", NPU_PROBE=tmp_path / "probe.json")
    run = npu_probe.load(tmp_path / "run")
    assert (run.ranks, run.steps, run.complete, run.warnings) == ([0, 1], [0, 1, 2], True, [])
    for quantity in ("grad", "param", "exp_avg", "exp_avg_sq"):
        names = {name for step, name, each in records(tmp_path / "run") if (step, each) == (0, quantity)}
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
