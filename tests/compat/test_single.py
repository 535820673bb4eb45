"""SingleSave and SingleComparator. test_msprobe.py checks their files against msprobe's own."""

import openpyxl
import pytest
import torch

import npu_probe
from npu_probe.compat import SingleComparator, SingleSave


def rows(path):
    header, *body = openpyxl.load_workbook(path).active.iter_rows(values_only=True)
    return [dict(zip(header, row, strict=True)) for row in body]


@pytest.mark.parametrize("processes", [1, 3])
def test_a_workbook_for_each_tag(tmp_path, processes, capfd):
    x = torch.arange(1.0, 201.0)
    for name, y in {"a": x.index_add(0, torch.tensor([7]), torch.tensor([2.0])), "b": x}.items():
        saver = SingleSave(tmp_path / name)
        for _ in range(2):
            saver.save({"y": x, "cut": x if name == "b" else x[:50]})
            saver.save({"y": [x.bfloat16(), y], f"only_{name}": 1.5, "nan": x if name == "b" else x * torch.nan})
            saver.step()
    books = SingleComparator.compare(tmp_path / "a", tmp_path / "b", tmp_path / "out", processes)
    assert [book.stem for book in books] == ["cut", "nan", "only_a", "only_b", "y"]
    cut, nan, only_a, _, y = map(rows, books)
    assert [(row["step"], row["micro_step"], row["id"]) for row in y[:4]] == [
        (0, 0, None),
        (0, 1, 0),
        (0, 1, 1),
        (1, 0, None),
    ]
    assert [y[0][key] for key in ("equal_percent", "first_difference", "max_absolute_error")] == [100, None, 0]
    assert list(y[2].values())[6:12] == [99.5, "[7]", 2, 0.25, 99.5, 99.5]
    assert (cut[0]["shape1"], cut[0]["shape2"], cut[0]["equal_percent"]) == ("[50]", "[200]", None)
    assert "shapes differ" in cut[0]["remark"]
    assert (only_a[0]["remark"], nan[0]["within_1_percent"], nan[0]["max_absolute_error"]) == (
        "Only dir1 has it.",
        0,
        "inf",
    )
    assert "Comparing tags" in capfd.readouterr().err


def test_tags_and_keys_stay_text_and_inside(tmp_path):
    tags = ["../../up", "..", "a/b", "a%2Fb", "=1+1", "层.0"]
    SingleSave(tmp_path / "deep/run").save({tag: {"=x/../y": torch.ones(1)} for tag in tags})
    assert {each.name for each in npu_probe.load(tmp_path / "deep/run").records()} == set(tags)
    books = SingleComparator.compare(tmp_path / "deep/run", tmp_path / "deep/run", tmp_path / "deep/out", 1)
    assert {book.parent for book in books} == {tmp_path / "deep/out"}
    assert [rows(book)[0]["id"] for book in books] == ["=x/../y"] * len(tags)
    assert [each.name for each in tmp_path.iterdir()] == ["deep"]


def test_ranks_have_folders_of_their_own_and_nothing_is_written_over(tmp_path, monkeypatch):
    def begin(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        SingleSave(tmp_path / "elsewhere")
        return SingleSave(tmp_path / "run")

    begin(0).save_ex({"x": torch.ones(1)}, 3)
    begin(1).save_ex({"x": torch.ones(1)}, 3)
    with pytest.warns(npu_probe.ProbeWarning, match="next free"):
        SingleSave.save_ex({"x": torch.zeros(1)}, 3)
    assert [(r.rank, r.name) for r in npu_probe.load(tmp_path / "run").records()] == [
        (0, "x#3"),
        (1, "x#3"),
        (1, "x#4"),
    ]
    with pytest.raises(npu_probe.ProbeError, match="earlier run"):
        begin(1).save({"x": torch.ones(1)})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: SingleSave(path, fmk="mindspore"), "Only 'pytorch'"),
        (lambda path: SingleSave(path).save(torch.ones(1)), "dict from tags"),
        (lambda path: SingleSave(path).save({"x" * 300: 1}), "no file name"),
        (lambda path: SingleSave(path).save_ex({"x": 1}, -1), "from 0 up"),
        (lambda path: SingleComparator.compare(path, path), "no values of SingleSave"),
    ],
)
def test_bad_input(tmp_path, call, words):
    with pytest.raises(npu_probe.ProbeError, match=words):
        call(tmp_path)


def test_a_nest_of_any_depth_is_kept(tmp_path):
    SingleSave(tmp_path).save({"cache": [{"k": torch.ones(1)}, [2.0, 3.0]]})
    (record,) = npu_probe.load(tmp_path).records()
    assert {value.path: value.norm for value in record.outputs} == {"value.0.k": 1, "value.1.0": 2, "value.1.1": 3}
