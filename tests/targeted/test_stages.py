"""`Probe.stage`, `Probe.kernel`, and their export."""

import json
import os

import pytest
import torch
from torch import nn

import npu_probe
from tests.monitoring.training import mlp
from tests.support import find, only
from tests.targeted.faults import STAGES, Mlp
from tests.test_cli import invoke

each_level = pytest.mark.parametrize("level", ["debug", "L0", "L1", "mix"])


def run(folder, fault, grad=False, dtype=torch.float32, **options):
    model, x = Mlp(fault).to(dtype), torch.randn(2, 8, 16).to(dtype)
    with npu_probe.capture(model, folder, **options) as probe, torch.set_grad_enabled(grad):
        model(probe, x)
    return folder


@each_level
@pytest.mark.parametrize("fault", ["wrong", "absent"])
@pytest.mark.parametrize(("other", "grad"), [("none", False), (None, False), (None, True)])
def test_the_wrong_middle_stage_is_blamed(tmp_path, level, fault, other, grad):
    bad, good = run(tmp_path / "bad", fault, level=level), run(tmp_path / "good", other, grad, level=level)
    for pair in ((bad, good), (good, bad)):
        assert [(c.module, c.cause) for c in npu_probe.compare(*pair).culprits] == [("(act)", "computation")]


@each_level
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("other", "grad"), [("none", False), (None, False), (None, True)])
def test_a_healthy_kernel_passes(tmp_path, level, dtype, other, grad):
    kernel = run(tmp_path / "kernel", "none", dtype=dtype, level=level)
    reference = run(tmp_path / "other", other, grad, level=level)
    for pair in ((kernel, reference), (reference, kernel)):
        result = npu_probe.compare(*pair)
        assert (result.culprits, result.gaps) == ([], [])
        assert any("no stage uses" in note for note in result.notes)
    assert invoke("nan", kernel).exit_code == 0  # its workspace holds one


def test_each_logical_tensor_is_read_once(tmp_path):
    dump = npu_probe.load(run(tmp_path, "none", on_nonfinite="raise"))
    records = {record.module: record for record in dump.records() if record.kind == "module"}
    up, act, kernel = (records[f"({name})"] for name in ("up", "act", "mlp"))
    assert (up.op, up.parent, act.inputs[0].id, act.inputs[0].producer) == ("MatMul", kernel, up.outputs[0].id, up.name)
    assert [value.path for value in kernel.inputs] == ["x", "w1", "w2", "boundary.6"]
    assert [value.path for value in kernel.outputs] == ["y", "boundary.6"]
    h = {"name": "h", "position": 3, "role": "intermediate", "producer": "up", "consumers": ["act"]}
    assert h in kernel.arguments["tensors"]
    assert not find(dump, "faulty")


def test_an_argument_that_is_changed_in_place_has_two_contents(tmp_path):
    stages = [{"name": name, "op": "Add", "inputs": [0], "outputs": [0]} for name in "ab"]
    with npu_probe.capture(tmp_path, level="debug") as probe, probe.kernel("k", stages, [x := torch.zeros(1)]):
        x += 2
    a, b, _ = npu_probe.load(tmp_path).records()
    assert (a.inputs[0].tensor(), a.outputs[0].status, b.outputs[0].tensor()) == (0, "skipped", 2)


@each_level
def test_a_stage_has_what_enters_and_leaves_it(tmp_path, level):
    x, cache, layer = torch.randn(2, 4), torch.zeros(3, 2), nn.Linear(4, 4)
    with npu_probe.capture(layer, tmp_path, level=level) as probe:
        with probe.stage("block"):
            q, k = layer(x).exp().chunk(2, -1)
            cache[:2] = x[:, :2] * 3
        (q * k).sum().backward()
    dump = npu_probe.load(tmp_path)
    stage = only(dump, "Stage")
    given = [value.tensor() for value in stage.inputs]
    assert all(any(each.equal(tensor) for each in given) for tensor in (x, layer.weight, layer.bias))
    made = [value.tensor() for value in stage.outputs if value.path.startswith("output")]
    assert [each.tolist() for each in made] == [each.tolist() for each in (q, k, cache)]
    assert (stage.code, dump.complete) == ('with probe.stage("block"):', True)
    assert level in ("debug", "L1") or only(dump, "Linear", phase="forward").parent is None
    assert not torch._C._len_torch_dispatch_stack()


def test_results_that_are_swapped_do_not_pass(tmp_path):
    stages, x = [{"name": "s", "op": "SinCos", "inputs": [0], "outputs": {"sin": 1, "cos": 2}}], torch.randn(9)
    with npu_probe.capture(tmp_path / "eager", level="debug") as probe, probe.stage("s"):
        kept = x.sin(), x.cos()
    for name, results in {"good": kept, "bad": kept[::-1]}.items():
        with npu_probe.capture(tmp_path / name, level="debug") as probe, probe.kernel("k", stages, (x, *results)):
            pass
    assert [npu_probe.compare(tmp_path / each, tmp_path / "eager").verdict for each in ("good", "bad")] == [
        "identical",
        "diverged",
    ]


@each_level
def test_a_kernel_in_backward(tmp_path, level):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            if factor is None:
                with probe.stage("scale"):
                    return grad * 2
            out = torch.empty(grad.shape)
            with probe.kernel("k", [{"name": "scale", "op": "Mul", "inputs": [0], "outputs": [1]}], (grad, out)):
                torch.mul(grad, factor, out=out)
            return out

    for factor in (None, 2, 3):
        model = mlp()
        model[2].register_forward_hook(lambda _, __, output: Double.apply(output))
        with npu_probe.capture(model, tmp_path / str(factor), level=level) as probe:
            model(torch.ones(5, 7)).sum().backward()
    assert npu_probe.compare(tmp_path / "2", tmp_path / "None").verdict == "identical"
    culprit = npu_probe.compare(tmp_path / "3", tmp_path / "None").culprits[0]
    assert (culprit.module.endswith("(scale)"), culprit.phase, culprit.cause) == (True, "backward", "scale")


def test_an_exception_passes_and_is_recorded(tmp_path):
    with npu_probe.capture(tmp_path, level="debug") as probe, pytest.raises(RuntimeError), probe.stage("s"):
        torch.ones(2) @ torch.ones(3)
    assert "raised" in only(npu_probe.load(tmp_path)).flags


def changed(**fields):
    return [STAGES[0], STAGES[1] | fields]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([], "one or more"),
        (["up"], "cannot be this str"),
        (changed(input={}), "Did you mean 'inputs'"),
        (changed(outputs={}), "needs a `name`"),
        (changed(name="up"), "this name too"),
        (changed(outputs={"a": 9}), "stage 'act': 'a' is bound to 9, which is no position among the 6"),
        (changed(outputs={"a": -1}), "no position"),
        (changed(outputs={"a": 5}), "no tensor but float"),
        (changed(inputs={"h": 2}), "and before to 3"),
        (changed(inputs={}, outputs={"h": 3}), "written by 'up' before"),
        (STAGES[1::-1], "read by 'act' before"),
    ],
)
def test_a_description_that_does_not_fit(tmp_path, stages, words):
    with npu_probe.capture(tmp_path) as probe, pytest.raises(npu_probe.ProbeError, match=words):
        probe.kernel("k", stages, [*torch.ones(5, 2), 0.5])


@pytest.mark.parametrize("links", [True, False])
def test_export(tmp_path, monkeypatch, links):
    def refuse(*_):
        raise OSError("no links here")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    dump = run(tmp_path / "run", "none")
    assert invoke("export", dump, "--to", "stages", "-o", tmp_path / "out", "--match", "*mlp*").exit_code == 0
    call = tmp_path / "out/rank0/step0/mlp_0"
    assert sorted(str(each.relative_to(call / "stages")) for each in call.rglob("*.pt")) == [
        *("__kernel_boundary__/input_00_arg6.pt", "__kernel_boundary__/output_00_arg6.pt"),
        *("act/input_00_h.pt", "act/output_00_a.pt"),
        *("down/input_00_w2.pt", "down/input_01_a.pt", "down/output_00_y.pt"),
        *("up/input_00_x.pt", "up/input_01_w1.pt", "up/output_00_h.pt"),
    ]
    made, used = call / "stages/up/output_00_h.pt", call / "stages/act/input_00_h.pt"
    assert made.samefile(used) == links
    assert torch.load(used).equal(only(npu_probe.load(dump), module="(up)").outputs[0].tensor())
    manifest = json.loads((call / "manifest.json").read_text())
    assert [each["role"] for each in manifest["tensors"] if each["name"] in "xhy"] == [
        "input",
        "intermediate",
        "output",
    ]
    assert all((call / port["file"]).exists() for stage in manifest["stages"] for port in stage["ports"])


def test_exported_names_neither_collide_nor_leave(tmp_path):
    names = ["../../up", "..", "a/b", "a\\b", "A_B", "__kernel_boundary__", "nul", "x" * 300]
    stages = [
        {"name": name, "op": "Copy", "inputs": {"/": 0}, "outputs": {name: n + 1}} for n, name in enumerate(names)
    ]
    with npu_probe.capture(tmp_path / "run", level="debug") as probe:
        for kernel in ("../k", "../k", "..?k"):
            with probe.kernel(kernel, stages, list(torch.randn(len(names) + 1, 2))):
                pass
    assert invoke("export", tmp_path / "run", "--to", "stages", "-o", tmp_path / "out").exit_code == 0
    files = list(tmp_path.rglob("*.pt"))
    assert len({str(each).lower() for each in files}) == 3 * 2 * len(names)
    assert {each.parents[4] for each in files} == {tmp_path / "out/rank0"}


def test_a_dump_without_stages_is_refused(tmp_path, record):
    done = invoke("export", record(None, lambda: torch.ones(1)).path, "--to", "stages", "-o", tmp_path / "out")
    assert (done.exit_code, "probe.kernel" in done.output) == (2, True)


def test_a_stage_whose_work_was_not_seen_is_no_pass(tmp_path):
    with npu_probe.capture(tmp_path, level="debug") as probe:
        probe.save("x", x := torch.ones(2))
        with probe.stage("s"):
            x.sum().item()
    assert npu_probe.compare(tmp_path, tmp_path).verdict == "inconclusive"


def launched(folder, factor=2, clobber=False):
    """It is given one buffer twice."""
    stages = [
        {"name": "up", "op": "Mul", "inputs": {"x": 0}, "outputs": {"h": 1}},
        {"name": "act", "op": "Sin", "inputs": {"h": 1}, "outputs": {"y": 2}},
    ]
    x, h = torch.arange(8.0), torch.empty(8)
    with npu_probe.capture(folder, level="debug") as probe, probe.kernel("k", stages, (x, h, h)):
        torch.mul(x, factor, out=h).sin_()
        x.mul_(not clobber)
    return folder


def test_a_shared_buffer_leaves_two_suspects(tmp_path):
    (culprit,) = npu_probe.compare(launched(tmp_path / "bad", 3), launched(tmp_path / "good")).culprits
    assert (culprit.module, culprit.cause, "here or in (up)" in culprit.detail) == ("(act)", "region", True)


def test_a_kernel_that_changes_its_input_is_named(tmp_path):
    (culprit,) = npu_probe.compare(launched(tmp_path / "bad", clobber=True), launched(tmp_path / "good")).culprits
    assert (culprit.module, culprit.cause) == ("(k)", "undeclared_write")


def test_an_argument_whose_storage_was_freed_is_skipped(tmp_path):
    x, out, workspace = torch.ones(4), torch.zeros(4), torch.ones(1 << 20)[4096:]
    workspace.untyped_storage().resize_(0)
    stages = [{"name": "copy", "op": "Copy", "inputs": [0], "outputs": [1]}]
    with npu_probe.capture(None, tmp_path) as probe, probe.kernel("k", stages, (x, out, workspace)):
        out.copy_(x)
    assert "freed" in only(npu_probe.load(tmp_path), "Kernel").inputs[1].reason
