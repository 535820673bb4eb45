"""Dumps that the real msprobe writes, and its `compare` on our export."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
import torch

import npu_probe
from tests import vendor
from tests.interop import msprobe_runs
from tests.support import environment, only, run_script
from tests.test_cli import invoke

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("msprobe")]
VICTIM = msprobe_runs.VICTIMS["gpt2"]  # it also has tied weights, and modules that hand their input on
PAIRS = [("L0", "L0"), ("tensor", "tensor"), ("ours", "L0"), ("ours", "tensor"), ("tensor", "ours")]
SAVING = """
    import torch
    from {tool} import PrecisionDebugger
    from {single} import SingleSave
    debugger, single = PrecisionDebugger(task="tensor", level="debug", dump_path="debug"), SingleSave("single")
    for step in range(2):
        x = torch.arange(4.0, requires_grad=True)
        for y in (x * 2, x * (3 + step)):
            debugger.save({{"y": [y, 1], "sizes": [1, 2], "text": "t"}}, "nest")
            debugger.save(y, "y")
            SingleSave.save({{"y": y, "list": [y, y.bfloat16()], "dict": {{"k": y}}}})
            y.sum().backward()
        single.save_ex({{"alone": x}})
        single.save_config({{"lr": 0.1}})
        debugger.step()
        single.step()
"""


def with_msprobe(folder, *command):
    folder.mkdir(exist_ok=True)
    variables = environment(PYTHONPATH=vendor.msprobe())
    done = subprocess.run(
        [sys.executable, *map(str, command)], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("msprobe")
    with_msprobe(folder / "L0", msprobe_runs.__file__, "gpt2", "statistics", "L0")
    with_msprobe(folder / "tensor", msprobe_runs.__file__, "gpt2", "tensor", "mix")
    msprobe_runs.run_cases("gpt2", lambda model, case: npu_probe.capture(model, folder / "ours" / case, task="tensor"))
    return folder


@pytest.mark.parametrize(("target", "reference"), PAIRS)
@pytest.mark.parametrize(("case", "phase"), [("scaled", "forward"), ("nan", "forward"), ("gradient", "backward")])
def test_a_planted_bug_is_named(dumps, target, reference, case, phase):
    (culprit,) = npu_probe.compare(dumps / target / case, dumps / reference / "healthy").culprits
    assert (culprit.module, culprit.phase) == (VICTIM, phase)
    assert culprit.source.rpartition(":")[0].endswith(("msprobe_runs.py", "modeling_gpt2.py"))


@pytest.mark.parametrize(("target", "reference"), PAIRS)
@pytest.mark.parametrize("case", ["healthy", "bf16"])
def test_a_healthy_run_passes_unless_there_are_only_statistics(dumps, target, reference, case):
    result = npu_probe.compare(dumps / target / case, dumps / reference / "healthy")
    assert not result.culprits
    assert ["but not that they agree" in gap for gap in result.gaps] == [True] * (reference == "L0")
    assert any("only modules" in note for note in result.notes) == (target != reference)


def test_tensors_show_what_statistics_cannot(dumps):
    first = {n: npu_probe.compare(dumps / "ours/swapped", dumps / n / "healthy").culprits[0] for n in ("L0", "tensor")}
    assert (first["tensor"].module, first["tensor"].cause, first["L0"].module != VICTIM) == (VICTIM, "order", True)


@pytest.mark.parametrize(("name", "op"), [("L0", "Conv1D"), ("tensor", "Tensor.sqrt")])
def test_nan_show_and_report(dumps, tmp_path, name, op):
    (culprit,) = json.loads(invoke("nan", dumps / name / "nan", "--json").output)["culprits"]
    assert (culprit["module"], culprit["op"]) == (VICTIM, op)
    assert invoke("nan", dumps / name / "healthy").exit_code == 0
    assert "NaN" in invoke("show", dumps / name / "nan/step0/rank0", "--match", VICTIM).output
    for runs in ([dumps / name / "nan"], [dumps / "ours/scaled", dumps / name / "healthy"]):
        assert invoke("report", *runs, "-o", tmp_path / "page.html").exit_code == 0
        assert VICTIM in (tmp_path / "page.html").read_text()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


DAMAGES = {
    "cut": lambda folder: (folder / "dump.json").write_text((folder / "dump.json").read_text()[:5000]),
    "empty": lambda folder: (folder / "dump.json").write_text('{"task": "tensor", "data": {}}'),
    "odd": lambda folder: (folder / "dump.json").write_text('{"data": {"Module.a.B.forward.0": [1]}}'),
    "missing": lambda folder: next(folder.rglob("Module*output*.pt")).unlink(),
    "pickle": lambda folder: torch.save(Trap(), next(folder.rglob("Module*output*.pt"))),
    "outside": lambda folder: (folder / "dump.json").write_text(
        (folder / "dump.json").read_text().replace('"data_name": "', '"data_name": "../dump_tensor_data/', 1)
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_dump_is_no_pass(dumps, tmp_path, damage):
    copy = shutil.copytree(dumps / "tensor/healthy", tmp_path / "copy")
    DAMAGES[damage](copy / "step0/rank0")
    result = npu_probe.compare(copy, dumps / "tensor/healthy")
    assert (result.verdict, "not whole" in result.gaps[0]) == ("inconclusive", True)


@pytest.mark.parametrize(("task", "reference"), [("statistics", "L0"), ("tensor", "tensor")])
def test_its_compare_pairs_our_export_with_its_own_dump(dumps, tmp_path, task, reference):
    msprobe_runs.run_cases("gpt2", lambda model, case: npu_probe.capture(model, tmp_path / case, task=task, level="L0"))
    assert invoke("export", tmp_path / "nan", "--to", "msprobe", "-o", tmp_path / "out").exit_code == 0
    paths = "-tp", tmp_path / "out/step0", "-gp", dumps / reference / "healthy/step0", "-o", tmp_path / "result"
    with_msprobe(tmp_path, vendor.msprobe() / "bin/msprobe", "compare", *paths)
    with open(next((tmp_path / "result").glob("*.csv")), encoding="utf-8-sig") as file:
        rows = [
            row for row in csv.DictReader(file) if row["NPU Tensor Shape"].startswith("[") and ".h." in row["NPU Name"]
        ]
    assert sum(row["Bench Name"] != "N/A" for row in rows) > 0.9 * len(rows) > 100
    first = next(row["NPU Name"] for row in rows if row["Result"] == "error")
    assert first.startswith(f"Module.{VICTIM}.Conv1D.forward.0.")


@pytest.mark.parametrize("level", ["L0", pytest.param("L1", marks=pytest.mark.exhaustive), "mix"])
def test_we_read_our_export_again(tmp_path, level):
    msprobe_runs.run_cases(
        "llama", lambda model, case: npu_probe.capture(model, tmp_path / case, task="tensor", level=level)
    )
    for case in ("healthy", "scaled"):
        assert invoke("export", tmp_path / case, "--to", "msprobe", "-o", tmp_path / f"{case}.out").exit_code == 0
    assert not npu_probe.compare(tmp_path / "healthy.out", tmp_path / "healthy.out").culprits
    culprit = npu_probe.compare(tmp_path / "scaled.out", tmp_path / "healthy.out").culprits[0]
    assert culprit.module == ("" if level == "L1" else msprobe_runs.VICTIMS["llama"])
    assert level == "L1" or npu_probe.compare(tmp_path / "healthy.out", tmp_path / "healthy").verdict == "identical"


def test_saved_values_of_either_tool(tmp_path):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    theirs.mkdir(), ours.mkdir()
    run_script(theirs, SAVING.format(tool="msprobe.pytorch", single="msprobe.core"), PYTHONPATH=vendor.msprobe())
    run_script(ours, SAVING.format(tool="npu_probe.compat", single="npu_probe.compat"))
    assert invoke("export", ours / "debug", "--to", "msprobe", "-o", ours / "out").exit_code == 0
    for mine, other in (("debug", "debug"), ("single", "single")):
        result = npu_probe.compare(ours / mine, theirs / other)
        assert (result.verdict, result.coverage.paired) == ("identical", result.coverage.total)
    for folder in (theirs / "debug", theirs / "single", ours / "out"):
        assert only(npu_probe.load(folder), name="y#1", step=1).outputs[0].tensor().tolist() == [0, 4, 8, 12]
    files = [sorted(each.relative_to(side) for each in (side / "single").rglob("*")) for side in (ours, theirs)]
    assert files[0] == files[1]


MODELS = """
    import torch
    from torch import nn
    from {tool} import PrecisionDebugger
    torch.manual_seed(0)
    front = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4, eps={eps}), nn.ReLU(inplace=True), nn.Linear(6, 8))
    back = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0), nn.Linear(8, 2))
    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path="{name}")
    debugger.start([front, back])
    back(front(torch.randn(5, 3, 8))).square().mean().backward()
    debugger.stop()
"""


def test_a_list_of_models_with_self_attention_and_work_in_place(tmp_path):
    run_script(tmp_path, MODELS.format(tool="msprobe.pytorch", eps=1e-5, name="theirs"), PYTHONPATH=vendor.msprobe())
    for name, eps in {"good": 1e-5, "bad": 0.1}.items():
        run_script(tmp_path, MODELS.format(tool="npu_probe.compat", eps=eps, name=name))
    assert npu_probe.compare(tmp_path / "good", tmp_path / "theirs").verdict in ("identical", "rounding")
    assert [each.module for each in npu_probe.compare(tmp_path / "bad", tmp_path / "theirs").culprits] == ["1"]
