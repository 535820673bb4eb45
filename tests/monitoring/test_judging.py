"""`compare` and `nan` on monitored runs."""

import contextlib
import csv
import json

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.config import QUANTITIES
from tests.monitoring.training import mlp
from tests.test_cli import invoke

pytestmark = pytest.mark.slow

FAULTY_STEP = 6


class Encoder(nn.Module):
    """It has ReLUs that flip, and a key bias whose gradient is nothing but rounding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(7, 32)
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        x = self.embed(x)
        x = x + (self.q(x) @ self.k(x).T / 6).softmax(-1) @ self.v(x)
        return self.head(x + self.mlp(x))


def run(folder, steps=12, seed=0, dtype=torch.float32, autocast=False, prepare=None, tamper=None, **options):
    torch.manual_seed(seed)
    model = Encoder().to(dtype)
    if prepare is not None:
        with torch.no_grad():
            prepare(model)
    kind, clip, scaler = options.pop("kind", torch.optim.AdamW), options.pop("clip", 0.5), options.pop("scaler", None)
    optimizer = kind(model.parameters(), **{"lr": 3e-3, **options.pop("settings", {})})
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with npu_probe.monitor(model, optimizer, folder, **options):
        for step in range(steps):
            x = torch.randn(16, 7, generator=torch.Generator().manual_seed(1000 * seed + step)).to(dtype)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
                loss = (model(x) - x[:, :3].sin()).square().mean()
            scaler.scale(loss).backward()
            if tamper is not None and step == FAULTY_STEP:
                with torch.no_grad():
                    tamper(model, optimizer)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
    return folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run(tmp_path_factory.mktemp("reference"))


def test_equal_runs_are_identical(tmp_path, reference):
    result = npu_probe.compare(run(tmp_path), reference, exact=True)
    assert (result.verdict, result.coverage.fraction, result.coverage.total) == ("identical", 1, 2 * 12 * 16 * 4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("how", [{"dtype": torch.float64}, {"dtype": torch.bfloat16}, {"autocast": True}])
def test_another_precision_is_rounding(tmp_path, seed, kind, how):
    options = {"seed": seed, "kind": kind, "quantities": QUANTITIES, "modules": "mlp"}
    result = npu_probe.compare(run(tmp_path / "a", **options, **how), run(tmp_path / "b", **options))
    assert (result.verdict, result.culprits, result.gaps) == ("rounding", [], [])
    assert npu_probe.compare(tmp_path / "b", tmp_path / "a").verdict == "rounding"
    assert npu_probe.compare(tmp_path / "a", tmp_path / "b", steps="9-11").verdict == "rounding"
    assert npu_probe.compare(tmp_path / "a", tmp_path / "b", exact=True).verdict != "identical"


FAULTS = {
    "scale": ({"tamper": lambda m, o: m.v.weight.grad.mul_(3)}, "v.weight:grad", FAULTY_STEP, "scale"),
    "spike": ({"tamper": lambda m, o: m.q.weight.grad.mul_(1e4)}, "q.weight:grad", FAULTY_STEP, "scale"),
    "nan": ({"tamper": lambda m, o: m.v.bias.grad[:1].fill_(torch.nan)}, "v.bias:grad", FAULTY_STEP, "nonfinite"),
    "absent": ({"tamper": lambda m, o: setattr(m.v.bias, "grad", None)}, "v.bias:grad", FAULTY_STEP, "absent"),
    "overwritten": ({"tamper": lambda m, o: m.v.weight.neg_()}, "v.weight:param", FAULTY_STEP, "weight"),
    "loaded wrongly": ({"prepare": lambda m: m.v.weight.neg_()}, "v.weight:param", 0, "weight"),
    "rate": ({"tamper": lambda m, o: o.param_groups[0].update(lr=4e-3)}, ":param", FAULTY_STEP, "update"),
    "beta": ({"settings": {"betas": (0.9, 0.99)}}, ":exp_avg_sq", 0, "update"),
    "clipping": ({"clip": 0.1}, ":grad", 0, "clipping"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_named(tmp_path, reference, fault, dtype):
    options, name, step, cause = FAULTS[fault]
    result = npu_probe.compare(run(tmp_path, dtype=dtype, **options), reference)
    (culprit,) = result.culprits
    assert (culprit.name[-len(name) :], culprit.step, culprit.cause) == (name, step, cause), culprit


def test_slow_drift_is_no_pass_unless_a_healthy_run_drifts_too(tmp_path):
    options = {"steps": 80, "settings": {"lr": 0.03}}
    a, b = run(tmp_path / "a", autocast=True, **options), run(tmp_path / "b", **options)
    result = npu_probe.compare(a, b)
    assert result.verdict == "inconclusive"
    assert "drifted" in result.gaps[0]
    result = npu_probe.compare(a, b, noise=run(tmp_path / "c", dtype=torch.bfloat16, **options))
    assert result.verdict == "rounding" and "zeros could pass" in result.notes[0]


GROSS_FAULTS = {
    "lost update": {"tamper": lambda m, o: o.param_groups[0].update(lr=0)},
    "reversed update": {"tamper": lambda m, o: o.param_groups[0].update(lr=-3e-3)},
    "zeroed matrix": {"prepare": lambda m: m.q.weight.zero_()},
    "zeroed gain": {"prepare": lambda m: m.mlp[0].weight.zero_()},
}


@pytest.mark.parametrize("quantities", [("param",), ("grad", "param")])
@pytest.mark.parametrize("fault", GROSS_FAULTS)
def test_a_gross_fault_passes_in_neither_order(tmp_path, fault, quantities):
    options = {"quantities": quantities, "steps": FAULTY_STEP + 1}
    a, b = run(tmp_path / "a", dtype=torch.bfloat16, **options, **GROSS_FAULTS[fault]), run(tmp_path / "b", **options)
    assert npu_probe.compare(a, b).verdict == npu_probe.compare(b, a).verdict != "rounding"


def test_the_order_of_the_runs_moves_no_threshold(tmp_path):
    options, verdicts = {"steps": FAULTY_STEP + 1, "clip": 1e3}, set()
    healthy = run(tmp_path / "healthy", dtype=torch.bfloat16, **options)
    for factor in (1.1, 1.2, 1.25, 1.3, 1.4, 2):
        scaled = run(tmp_path / str(factor), tamper=lambda m, o, by=factor: m.head.weight.grad.mul_(by), **options)
        verdicts.add((npu_probe.compare(scaled, healthy).verdict, npu_probe.compare(healthy, scaled).verdict))
    assert verdicts == {("rounding", "rounding"), ("diverged", "diverged")}


def test_a_quantity_that_one_run_lacks_is_a_gap_unless_gradients_and_parameters_cover_it(tmp_path, reference):
    result = npu_probe.compare(run(tmp_path / "a", quantities="grad"), reference)
    assert result.verdict == "inconclusive" and "quantities=['exp_avg', " in result.gaps[0]
    result = npu_probe.compare(run(tmp_path / "b", quantities=("grad", "param")), reference)
    assert result.passed and "exp_avg, exp_avg_sq" in result.notes[0]


def test_what_only_one_run_has_is_said(tmp_path, reference):
    result = npu_probe.compare(run(tmp_path / "a", steps=5, quantities="grad", exclude="head.*"), reference)
    assert result.verdict == "inconclusive"
    assert "Only the reference has step 5" in result.gaps[0]
    assert "head.weight:grad" in result.gaps[1]
    assert "exp_avg, exp_avg_sq, param" in result.gaps[2]


def test_map_and_table(tmp_path):
    for name, model in {"a": mlp(), "b": nn.Sequential(mlp())}.items():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 if name == "a" else 0.2)
        with npu_probe.monitor(model, optimizer, tmp_path / name):
            model(torch.ones(7)).sum().backward()
            optimizer.step()
    assert npu_probe.compare(tmp_path / "a", tmp_path / "b").verdict != "rounding"
    result = npu_probe.compare(tmp_path / "a", tmp_path / "b", map={"": "0"}, csv=tmp_path / "t.csv")
    with open(tmp_path / "t.csv", encoding="utf-8-sig") as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    assert (rows["2.bias:grad"]["call_result"], rows["2.bias:grad"]["reference_name"]) == ("equal", "0.2.bias:grad")
    assert rows[result.culprits[0].name]["call_result"] == "culprit"
    assert result.culprits[0].op == "param"


def test_a_capture_is_no_reference(tmp_path, reference):
    with npu_probe.capture(model := mlp(), tmp_path):
        model(torch.ones(7))
    with pytest.raises(npu_probe.ProbeError, match="monitored run and a capture"):
        npu_probe.compare(tmp_path, reference)


@pytest.mark.parametrize("alerts", [True, False])
def test_nan_names_the_parameter_though_clipping_spreads_it(tmp_path, alerts):
    done = invoke("nan", run(tmp_path, alerts=alerts, **FAULTS["nan"][0]), "--json")
    (culprit,) = json.loads(done.output)["culprits"]
    assert (done.exit_code, culprit["name"], culprit["step"]) == (1, "v.bias:grad", FAULTY_STEP)


def test_nan_passes_an_overflow_that_the_scaler_took_back(tmp_path, reference):
    overflow = {"tamper": lambda m, o: m.v.bias.grad.fill_(torch.inf), "scaler": torch.amp.GradScaler("cpu")}
    done = invoke("nan", run(tmp_path, **overflow))
    assert done.exit_code == 0
    assert f"1 overflow(s), the first in step {FAULTY_STEP}" in done.output
    (culprit,) = npu_probe.compare(tmp_path, reference).culprits
    assert (culprit.cause, culprit.step) == ("skipped", FAULTY_STEP)
