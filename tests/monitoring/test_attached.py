"""The monitor in a script that is not edited, on a device, and in a process that is killed."""

import pytest

import npu_probe
from tests.monitoring.training import metrics
from tests.support import ROOT, run_script

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, sys, torch
from torch import nn

torch.manual_seed(0)
teacher = nn.Linear(4, 2)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(12):
    x = torch.randn(32, 4)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), teacher(x).detach()).backward()
    model[2].bias.grad *= 500 if step == 10 else 1
    optimizer.step()
print([each.tolist() for each in model.parameters()], flush=True)
if sys.argv[1:]:
    os.kill(os.getpid(), signal.SIGTERM)
"""


def test_section_of_the_configuration(tmp_path):
    (tmp_path / "m.yaml").write_text("dump_path: m\nmonitor:\n  modules: '0'\n  capture_on_alert: true\n")
    done = run_script(tmp_path, SCRIPT, NPU_PROBE="m.yaml")
    assert done.stdout == run_script(tmp_path, SCRIPT).stdout
    assert "spike alert at step 10, rank 0: 2.bias:grad" in done.stderr
    run = npu_probe.load(tmp_path / "m")
    assert (run.steps, run.complete, run.warnings) == (list(range(12)), True, [])
    assert set(metrics(run, 0)) == set(metrics(run, 11)) >= {"0:activation", "0:activation_grad", "2.weight:exp_avg"}
    assert npu_probe.load(tmp_path / "m/alerts/step11").steps == [11]


def test_ready_configuration_and_sigterm(tmp_path):
    done = run_script(tmp_path, SCRIPT, "kill", check=False, NPU_PROBE=ROOT / "configs/monitor.yaml")
    assert done.returncode == -15
    run = npu_probe.load(tmp_path / "runs/monitor")
    assert (run.steps[-1], run.alerts[0].step) == (11, 10)


def test_script_without_an_optimizer_says_so(tmp_path):
    (tmp_path / "m.toml").write_text('dump_path = "m"\n[monitor]\n')
    done = run_script(tmp_path, "import torch; torch.nn.Linear(2, 2)(torch.ones(2))", NPU_PROBE="m.toml")
    assert "the monitor follows an optimizer" in done.stderr


def test_device_is_not_waited_for(tmp_path):
    pytest.importorskip("tests.fake_npu")
    script = """
    import functools, threading, torch, npu_probe
    from npu_probe.config import QUANTITIES
    from tests import fake_npu
    from tests.monitoring.training import metrics, mlp, monitored, train

    log = fake_npu.install()

    def run(device):
        model = mlp().to(device)
        tamper = lambda step: model[2].weight.grad.mul_(100 if step == 6 else 1)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        log.clear()
        loop = functools.partial(train, steps=8, tamper=tamper)
        return monitored(device, model, optimizer, loop, quantities=QUANTITIES)

    device = run("npu")
    assert log.blocking_on(threading.current_thread()) == ["copy to the device"] * 8  # the batches
    host = run("cpu")
    assert device.complete and not device.warnings, device.warnings
    assert len(host.alerts) == 1 and device.alerts == host.alerts
    for mine, theirs in zip(device.records(), host.records(), strict=True):
        assert (mine.name, mine.returned) == (theirs.name, theirs.returned)
        assert (mine.outputs[0].device, mine.outputs[0].fingerprint) == ("npu:0", theirs.outputs[0].fingerprint)
    """
    run_script(tmp_path, script)
