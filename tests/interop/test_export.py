import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import npu_probe
from tests.interop.writers import FRACTAL_NZ, write_ge
from tests.support import ROOT, run_script

NAMES = ["=1+1", "/tmp/x", "a/b", "a_b", "A_B", "名" * 200, "nul\n"]
READERS = {
    "npy": lambda path, entry: torch.from_numpy(np.load(path, allow_pickle=False)),
    "pt": lambda path, entry: torch.load(path, weights_only=True),
    "safetensors": lambda path, entry: load_file(path)[entry["key"]],
}


@pytest.fixture
def run(tmp_path):
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, nn.Linear(3, 3))
    with npu_probe.capture(model.bfloat16(), tmp_path / "run", task="tensor") as probe:
        for _ in range(2):
            result = model(torch.randn(2, 3).bfloat16()).detach()
            (result.to(torch.complex128), result.to(torch.float8_e4m3fn), result.sum() > 0, result[:0] + 1)
            probe.step()
    return npu_probe.load(tmp_path / "run")


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize("target", READERS)
def test_every_saved_value_comes_back(run, tmp_path, command, target):
    out = tmp_path / "out"
    done = command("export", run.path, "--to", target, "-o", out)
    assert done.exit_code == 0, done.output
    entries = {(e["step"], e["record"], e["side"], e["path"]): e for e in manifest(out)["values"]}
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert files == {"manifest.json", *(entry["file"] for entry in entries.values())}
    assert len({name.lower() for name in files}) == len(files) and all(name.count("/") in (0, 2) for name in files)
    for record in run.records():
        for side, values in (("input", record.inputs), ("output", record.outputs)):
            for value in (each for each in values if each.content.saved):
                entry, expected = entries.pop((record.step, record.name, side, value.path)), value.tensor()
                found = READERS[target](out / entry["file"], entry)
                assert str(found.dtype) == f"torch.{entry['stored_as']}"
                if entry["stored_as"] == "uint8":
                    found = found.view(expected.dtype).view(entry["shape"])
                assert found.shape == expected.shape and found.tolist() == expected.tolist()
    assert not entries
    assert ("no bfloat16, so it is written as float32" in done.output) == (target == "npy")


def test_csv_keeps_text_as_text_and_filters_apply(run, tmp_path, command):
    assert command("export", run.path, "--to", "csv", "-o", tmp_path / "o", "--steps", "1,3-4", "--match", "=*").output
    with (tmp_path / "o/values.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["step"], row["module"]) for row in rows} == {("1", "'=1+1")}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert min(float(row["min"]) for row in rows if row["min"]) < 0


def test_refusals_leave_the_disk_alone(run, tmp_path, command, record):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine.txt").write_text("mine")
    statistics = record(None, lambda: torch.ones(2) + 1)
    before = sorted(tmp_path.rglob("*"))
    for dump, options, message in [
        (run, ["-o", tmp_path / "full"], "Nothing is overwritten"),
        (run, ["-o", tmp_path / "full/mine.txt"], "Nothing is overwritten"),
        (run, ["-o", run.path / "out"], "inside the dump"),
        (run, ["-o", tmp_path / "new", "--ranks", "5"], "passes the filters"),
        (run, ["-o", tmp_path / "new", "--steps", "3-1"], "rising ranges"),
        (statistics, ["-o", tmp_path / "new"], "no saved tensors"),
    ]:
        done = command("export", dump.path, "--to", "pt", *options)
        assert done.exit_code == 2 and message in done.output
    assert sorted(tmp_path.rglob("*")) == before


def test_a_foreign_dump_exports(tmp_path, command):
    tensor = torch.randn(5, 20)
    write_ge(tmp_path / "ge/20250101120000/0", "Add", "../../up", 1, [], [tensor], FRACTAL_NZ)
    assert command("export", tmp_path / "ge", "--to", "npy", "-o", tmp_path / "out").exit_code == 0
    (entry,) = manifest(tmp_path / "out")["values"]
    assert entry["file"].count("/") == 2 and np.array_equal(np.load(tmp_path / "out" / entry["file"]), tensor)


def test_our_own_dumps_still_need_no_torch(tmp_path):
    source = """
    import sys
    from npu_probe.cli import main
    import npu_probe

    assert npu_probe.compare(sys.argv[1], sys.argv[1]).verdict == "identical"
    main(["export", sys.argv[1], "--to", "csv", "-o", "out"], standalone_mode=False)
    assert "torch" not in sys.modules
    """
    run_script(tmp_path, source, ROOT / "tests/data/format1")
