"""Dumps and graph text that the real torchair backend writes on the CPU."""

import shutil

import numpy as np
import pytest
import torch

import npu_probe
from tests.ascend import real_torchair
from tests.interop.writers import FRACTAL_NZ, write_ge
from tests.support import only

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchair")]

SCRIPT = """
import os, torch
from torch import nn
from tests.ascend import real_torchair
from npu_probe.ascend import set_fx_dump_config

torchair = real_torchair.load()


class Model(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.up, self.down, self.bug = nn.Linear(32, 48), nn.Linear(48, 8), bug

    def forward(self, x):
        a, b = self.up(x).split(24, -1)
        a = torch.softmax(a * (0.55 if self.bug == "scale" else 0.5), -1)
        b = b.relu().tanh() if self.bug == "extra" else b.relu()
        if self.bug == "downcast":
            b = b.bfloat16().float()
        return self.down(torch.cat([a, b], -1))


def dump(name, bug=None, dtype=torch.float32, train=False, autocast=False, text=False):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, config = Model(bug).to(dtype), torchair.CompilerConfig()
    if text:
        config.debug.graph_dump.type, config.debug.graph_dump.path, config.debug.run_eagerly = "txt", name, True
    else:
        set_fx_dump_config(name, compiler_config=config)
    compiled = torch.compile(model, backend=torchair.get_npu_backend(compiler_config=config))
    for step in range(2):
        with torch.set_grad_enabled(train), torch.autocast("cpu", enabled=autocast):
            result = compiled(torch.randn(20, 32).to(dtype))
        if train:
            result.square().sum().backward()
    torch.save(result.detach(), f"{name}.pt")


dump("good"), dump("scale", "scale"), dump("extra", "extra"), dump("downcast", "downcast")
dump("autocast", autocast=True), dump("train", train=True), dump("train_bf16", dtype=torch.bfloat16, train=True)
dump("text", text=True)
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchair")
    real_torchair.run(folder, SCRIPT)
    return folder


def test_an_fx_dump_reads_as_a_run(dumps, command):
    run = npu_probe.load(dumps / "good")
    assert (run.ranks, run.steps, run.complete) == ([0], [0, 1], True)
    records = {record.name: record for record in run.records(step=1)}
    assert torch.equal(list(records.values())[-1].outputs[0].tensor(), torch.load(dumps / "good.pt"))
    product = records["graph_1.mul:aten.mul.Tensor"]
    assert product.arguments == {"other": 0.5}
    assert [value.producer for value in product.inputs] == ["graph_1.split:aten.split.Tensor"]
    weight = records["graph_1.t:aten.t.default"]  # NumPy stores its result in column order
    assert torch.equal(weight.outputs[0].tensor(), weight.inputs[0].tensor().T)
    assert weight.outputs[0].norm == pytest.approx(weight.inputs[0].tensor().norm().item())
    shown = command("show", dumps / "good", "-d").output
    assert "FX dump" in shown and "bfloat16 as float32" in shown and "graph_1.relu" in shown
    assert npu_probe.compare(dumps / "good", dumps / "good").verdict == "identical"


@pytest.mark.parametrize(
    ("bug", "op", "cause"),
    [("scale", "mul", "argument"), ("extra", "tanh", "operators"), ("downcast", "_to_copy", "operators")],
)
def test_a_planted_bug_is_found(dumps, bug, op, cause):
    result = npu_probe.compare(dumps / bug, dumps / "good")
    assert [(each.op.split(".")[1], each.cause) for each in result.culprits] == [(op, cause)]


@pytest.mark.parametrize(("target", "reference"), [("train_bf16", "train"), ("autocast", "good")])
def test_bfloat16_stored_as_float32_is_not_blamed(dumps, target, reference):
    assert npu_probe.compare(dumps / target, dumps / reference).verdict == "rounding"
    assert npu_probe.compare(dumps / reference, dumps / target).verdict == "rounding"
    assert npu_probe.compare(dumps / "extra", dumps / "autocast").culprits[0].op == "aten.tanh.default"


def ge_dump(dumps, folder, error=1.0, with_inputs=True, fused=False):
    """What the device would write for the graph in the real text, in blocked layouts and with other rounding."""
    shutil.copytree(dumps / "text", folder)
    graph = next(folder.rglob("dynamo_original_*")).read_text().split('"')[1]
    for step in (0, 1):
        fx = {r.name.split(":")[0][8:]: r for r in npu_probe.load(dumps / "good").records(step)}
        (b1, x, w1), (b2, _, w2) = ([value.tensor() for value in fx[node].inputs] for node in ("addmm", "addmm_1"))
        up = (x.double() @ w1.double() + b1).float()
        a, b = up.split(24, -1)
        soft = (a * 0.5).softmax(-1) * error
        joined = torch.cat([soft, b.relu()], -1)
        ops = [
            ("Transpose", "Transpose", [w1.T], [w1]),
            ("MatMulV2", "MatMulV2", [x, w1], [x @ w1]),
            ("Mul", "Mul", [x @ w1], [x @ w1]),
            ("Add", "Add", [x @ w1, b1], [up]),
            ("SplitV", "SplitV", [up], [a, b]),
            *([] if fused else [("Mul", "Mul_1", [a], [a * 0.5]), ("Cast", "Cast_1", [a * 0.5], [a * 0.5])]),
            ("SoftmaxV2", "Mul_1Cast_1SoftmaxV2" if fused else "SoftmaxV2", [a if fused else a * 0.5], [soft]),
            ("Relu", "Relu", [b], [b.relu()]),
            ("ConcatV2D", "ConcatV2", [soft, b.relu()], [joined]),
            ("MatMulV2", "MatMulV2_1Mul_2Add_1", [joined, w2, b2], [joined @ w2 + b2]),
        ]
        for time, (kind, name, inputs, outputs) in enumerate(ops):
            place = folder / f"worldsize1_global_rank0/20250101120000/3/{graph}_0/1/{step}"
            write_ge(place, kind, name, time, inputs if with_inputs else [], outputs, FRACTAL_NZ)
    return folder


@pytest.mark.parametrize("options", [{}, {"with_inputs": False}, {"fused": True}])
def test_the_graph_text_pairs_ge_with_fx(dumps, tmp_path, options):
    healthy = npu_probe.compare(ge_dump(dumps, tmp_path / "healthy", **options), dumps / "good")
    assert healthy.verdict == "rounding", healthy
    faulty = ge_dump(dumps, tmp_path / "faulty", 1.01, **options)
    for reference in (dumps / "good", tmp_path / "healthy"):
        (culprit,) = npu_probe.compare(faulty, reference).culprits
        assert (culprit.op, culprit.cause) == ("aten._softmax.default", "scale") and "SoftmaxV2" in culprit.name
    relu = only(npu_probe.load(faulty), "relu", step=0)
    assert relu.inputs[0].producer == "graph_1.split:aten.split.Tensor@SplitV"


def test_ge_without_its_graph_text_does_not_pass(dumps, tmp_path):
    folder = ge_dump(dumps, tmp_path / "ge")
    for text in folder.rglob("*.txt"):
        text.unlink()
    assert npu_probe.compare(folder, dumps / "good").verdict == "inconclusive"
    assert any("cannot be paired" in warning for warning in npu_probe.load(folder).warnings)


@pytest.mark.parametrize("damage", ["cut", "huge", "noise", "gone"])
def test_a_damaged_fx_file_does_not_pass(dumps, tmp_path, damage):
    shutil.copytree(dumps / "good", tmp_path / "copy")
    path = min((tmp_path / "copy").rglob("relu*OUTPUT*"))
    if damage == "huge":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**20,) * 3})
    elif damage == "gone":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-4] if damage == "cut" else b"no array")
    result = npu_probe.compare(tmp_path / "copy", dumps / "good")
    assert result.verdict == "inconclusive" and "relu" in result.gaps[0]
