import csv
import json
import math
import sys

import openpyxl
import pytest
import torch

import npu_probe
from npu_probe.analysis.tables import files as tables
from tests.report.support import AWKWARD, dump, invoke, model_of
from tests.support import run_script


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def row_of(tmp_path, target, reference, task="tensor"):
    for side, tensor in (("a", target), ("b", reference)):
        with npu_probe.capture(None, tmp_path / side, level="debug", task=task) as probe:
            probe.save("x", tensor)
    npu_probe.compare(tmp_path / "a", tmp_path / "b", csv=tmp_path / "table.csv")
    (row,) = (row for row in read_csv(tmp_path / "table.csv") if row["side"] == "output")
    return row


def test_the_measures_are_those_of_the_tensors(tmp_path):
    b = torch.randn(3, 100_000, dtype=torch.float64)  # more than one chunk
    a = b.clone()
    a[2, 90_000:] *= 1 + 0.02 * torch.rand(10_000)
    relative, row = ((a - b) / b).abs(), row_of(tmp_path, a, b)
    expected = {
        "relative_l2": (a - b).norm() / b.norm(),
        "cosine": torch.cosine_similarity(a.flatten(), b.flatten(), 0),
        "max_abs_error": (a - b).abs().max(),
        "max_rel_error": relative.max(),
        "share_equal": (a == b).double().mean(),
        "share_within_thousandth": (relative <= 1e-3).double().mean(),
        "share_within_hundredth": (relative <= 1e-2).double().mean(),
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()})
    assert (row["first_difference"], row["basis"], row["call_result"]) == ("[2, 90000]", "tensors", "culprit")


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([math.nan, math.inf, 0, 2], [math.nan, math.inf, 0, 1], ["0.75", "1.0", "1.0", "[3]"]),
        ([1, math.nan], [1, 2.0], ["0.5", "inf", "inf", "[1]"]),
        ([1, 3.0], [0, 3.0], ["0.5", "1.0", "0.0", "[0]"]),
        ([7, 2**60 + 1], [7, 2**60], ["0.5", "1.0", str(2.0**-60), "[1]"]),
        ([1j, 2j], [1j, 1j], ["0.75", "1.0", "1.0", "[1]"]),
    ],
)
def test_awkward_elements(tmp_path, a, b, expected):
    row = row_of(tmp_path, torch.tensor(a), torch.tensor(b))
    assert [row[name] for name in ("share_equal", "max_abs_error", "max_rel_error", "first_difference")] == expected


def test_statistics_give_estimates_and_leave_the_rest_empty(tmp_path):
    runs = [dump(tmp_path / str(n), model_of(f), level="L0") for n, f in enumerate((torch.sin, torch.tanh))]
    npu_probe.compare(*runs, csv=tmp_path / "t.csv")
    row = next(row for row in read_csv(tmp_path / "t.csv") if (row["module"], row["side"]) == ("middle", "output"))
    hidden = model_of().first(torch.randn(4, 8, generator=torch.Generator().manual_seed(0))).detach().flatten()
    a, b = hidden.sin(), hidden.tanh()
    assert row["basis"] == "estimated" and row["share_equal"] == row["max_abs_error"] == ""
    assert float(row["relative_l2"]) == pytest.approx(float((a - b).norm() / b.norm()), rel=0.4)
    assert float(row["cosine"]) == pytest.approx(float(torch.cosine_similarity(a, b, 0)), abs=0.01)


def test_both_tables_hold_every_step_and_keep_names_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SHEET_ROWS", 100)
    target = dump(tmp_path / "a", model_of(torch.log, AWKWARD), seeds=(0, 1))
    reference = dump(tmp_path / "b", model_of(names=AWKWARD), seeds=(0, 1))
    done = invoke("compare", target, reference, "--json", "--csv", tmp_path / "t.csv", "--xlsx", tmp_path / "t.xlsx")
    assert done.exit_code == 1 and json.loads(done.output)["verdict"] == "diverged"
    rows = read_csv(tmp_path / "t.csv")
    assert {row["module"] for row in rows} == {"", AWKWARD[0], f"'{AWKWARD[1]}", *AWKWARD[2:]}
    assert {row["step"] for row in rows} == {"0", "1"}
    assert {row["step"] for row in rows if row["call_result"] == "culprit"} == {"0"}
    assert any(row["call_result"] == "only in reference" and "tanh" in row["op"] for row in rows)
    sheets = openpyxl.load_workbook(tmp_path / "t.xlsx").worksheets
    cells = [row for sheet in sheets for row in sheet.iter_rows(min_row=2)]
    assert len(sheets) > 1 and len(cells) == len(rows)
    assert {row[3].value for row in cells} >= set(AWKWARD)
    assert {cell.data_type for row in cells for cell in row} <= {"s", "n"}


def test_a_missing_extra_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    run = dump(tmp_path / "run", model_of())
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    with pytest.raises(npu_probe.ProbeError, match="pip install XlsxWriter"):
        npu_probe.compare(run, run, csv=tmp_path / "t.csv", xlsx=tmp_path / "t.xlsx")
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_tensor_dumps_are_compared_tabled_and_reported_in_bounded_memory(big_folder):
    base = torch.randn(2**19, dtype=torch.float64)
    for side, factor in (("a", 1 + 2e-16), ("b", 1)):
        with npu_probe.capture(None, big_folder / side, level="debug", task="tensor") as probe:
            for number in range(64):
                probe.save(f"x{number}", (base + number) * factor)
    script = """
        import re
        from npu_probe import compare
        from npu_probe.report import parts
        from npu_probe.report.document import write_comparison

        parts.MOST_PICTURES = 2  # for time's sake

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        before = peak()
        print(compare("a", "b", csv="t.csv").verdict, write_comparison("r.html", "a", "b").verdict, peak() - before)
    """
    *verdicts, growth = run_script(big_folder, script).stdout.split()
    size = sum(file.stat().st_size for file in big_folder.glob("*/*/tensors/*"))
    assert verdicts == ["rounding"] * 2 and {row["basis"] for row in read_csv(big_folder / "t.csv")} == {"tensors"}
    assert size > 500e6 and int(growth) < size / 2
