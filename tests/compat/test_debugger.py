import json
import types

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.compat import PrecisionDebugger, module_dump, module_dump_end
from tests import vendor
from tests.support import ROOT, find, only, run_script


@pytest.fixture
def debugger(tmp_path, monkeypatch):
    monkeypatch.setattr(PrecisionDebugger, "_session", None)
    return lambda **options: PrecisionDebugger(dump_path=tmp_path, **options)


def test_start_stop_step_and_first_step(debugger, tmp_path):
    first, model = debugger(level="L0", step=["10-11"]), nn.ReLU()
    debugger(level="L1")
    first.set_init_step(9)
    for _ in range(4):
        for given in (1.0, 2.0):
            PrecisionDebugger.start(model, rank_id=3)
            model(torch.tensor([given]))
            PrecisionDebugger.stop()
            model(torch.zeros(1))
        first.step()
    dump = npu_probe.load(tmp_path)
    assert (dump.complete, dump.ranks) == (True, [3])
    assert [(r.step, r.inputs[0].max) for r in dump.records()] == [(10, 1.0), (10, 2.0), (11, 1.0), (11, 2.0)]


def test_token_range_counts_from_its_start(debugger, tmp_path):
    dumper, model = debugger(level="L0"), nn.ReLU()
    for first in (0, 10):
        dumper.start(model, token_range=[1, 2])
        for token in range(first, first + 4):
            model(torch.tensor([token]))
        dumper.stop()
    assert [r.inputs[0].max for r in npu_probe.load(tmp_path).records()] == [1, 2, 11, 12]


def test_save_at_level_debug_needs_no_start(debugger, tmp_path):
    dumper, x = debugger(level="debug"), torch.ones(2, requires_grad=True)
    dumper.save({"x": x, "n": 3}, "batch")
    dumper.save(x, "batch", save_backward=False)
    (x * 5).sum().backward()
    dumper.step()
    records = list(npu_probe.load(tmp_path).records())
    assert [(r.name, r.outputs[0].tensor().tolist()) for r in records] == [
        ("batch", [1, 1]),
        ("batch#1", [1, 1]),
        ("batch.x:grad", [5, 5]),
    ]
    assert records[0].arguments == {"value.n": 3}
    assert not x._backward_hooks


def test_custom_api_and_module_dump(debugger, tmp_path):
    dumper, block = debugger(), nn.Sequential(nn.Tanh())
    kernels = types.SimpleNamespace(fused=(fused := lambda x, scale: x * scale))
    dumper.register_custom_api(kernels, "fused", "Mine")
    dumper.start(nn.Identity())
    module_dump(block, "block")
    y = block(kernels.fused(torch.ones(4, requires_grad=True), 3.0))
    module_dump_end()
    y.sum().backward()
    dumper.restore_custom_api(kernels, "fused")
    dumper.stop()
    dump = npu_probe.load(tmp_path)
    call = only(dump, "Mine.fused", phase="forward")
    assert (call.arguments["scale"], call.outputs[0].norm, kernels.fused) == (3.0, 6.0, fused)
    assert [r.phase for r in find(dump, module="block")] == ["forward", "backward"]
    assert not find(dump, "tanh")


def test_name_that_we_lack_points_to_its_replacement():
    with pytest.raises(ImportError, match="flag 'random'"):
        from npu_probe.compat import random_save  # noqa: F401


SCRIPT = """
import torch
from torch import nn
from {package} import PrecisionDebugger, seed_all

seed_all(7, rm_dropout=True)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.5), nn.GELU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
debugger = PrecisionDebugger("../config.json")
for step in range(3):
    debugger.start(model)
    model(torch.randn(5, 8, requires_grad=True)).square().sum().backward()
    debugger.stop()
    debugger.step()
    optimizer.step()
"""


@pytest.mark.slow
def test_same_script_gives_the_same_statistics_as_real_msprobe(tmp_path):
    config = {"task": "statistics", "dump_path": "out", "level": "L0", "step": ["1-2"], "statistics": {"list": []}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name, package, path in (("theirs", "msprobe.pytorch", vendor.msprobe()), ("ours", "npu_probe.compat", ROOT)):
        (tmp_path / name).mkdir()
        run_script(tmp_path / name, SCRIPT.format(package=package), PYTHONPATH=path)
    ours = npu_probe.load(tmp_path / "ours/out")
    assert (ours.steps, ours.complete) == ([1, 2], True)
    checked = 0
    for step in ours.steps:
        (file,) = (tmp_path / f"theirs/out/step{step}").glob("*/dump.json")
        theirs = json.loads(file.read_text())["data"]
        for call in (call for call in ours.records(step) if call.module):
            entry = theirs[f"Module.{call.module}.{call.op}.{call.phase}.0"]
            inputs = entry.get("input") or [*entry["input_args"], *entry.get("parameters", {}).values()]
            for value, other in [*zip(call.inputs, inputs, strict=True), (call.outputs[0], entry["output"][0])]:
                want = [other[key] for key in ("Min", "Max", "Mean", "Norm")]
                assert [value.min, value.max, value.mean, value.norm] == pytest.approx(want, rel=1e-5, abs=1e-6), call
                checked += 1
    assert checked > 40
